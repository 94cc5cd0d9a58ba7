"""Checks a recording's velocities against its poses, and estimates the kind that it leaves out."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Float

from rigidformer_jax.engines.recording import VELOCITIES, Recording
from rigidformer_jax.errors import InputError, naming
from rigidformer_jax.geometry.mesh import Mesh
from rigidformer_jax.geometry.quaternions import rotate
from rigidformer_jax.physics.flight import instant_velocities, mean_velocities

Track = Float[np.ndarray, "frames 3"]

_WINDOW = 0.05  # s. Over single frames, a difference of poses may be mostly noise.
# Motion within a window that is too little to judge by: in lengths of the body, and in radians.
_STILL_LENGTHS, _STILL_RADIANS = 0.01, 0.02
_EVIDENCE = 10  # times that motion, below which even a whole recording shows too little
# The misfit that is refused if another reading fits three times as well, and the one that is refused in any case.
_SUSPECT, _WRONG = 0.1, 0.3


def check_velocities(recording: Recording, meshes: Mapping[str, Mesh]) -> None:
    """Velocities may be those of the instant, or differences to the frame before or after."""
    if recording.velocities is None and recording.angular_velocities is None:
        return
    rate, quaternions = recording.frame_rate, recording.quaternions
    arms = rotate(recording.centres(meshes), quaternions)
    linear, angular = mean_velocities(recording.positions + arms, quaternions, 1 / rate)
    # A body can hop this far between two frames, which the velocities at the frames do not show.
    hop = np.linalg.norm(recording.gravity) / rate**2 / 2
    for body, (shape, size) in enumerate(zip(recording.shape, recording.size, strict=True)):
        poses, spin = quaternions[:, body], np.concatenate([angular[:1, body], angular[:, body]])
        length = size * np.ptp(meshes[shape].vertices, axis=0).max()
        with naming(f"body {body}"):
            if recording.angular_velocities is not None:
                spin = recording.angular_velocities[:, body].astype(np.float64)
                readings = _readings(spin, poses, rate) | {
                    "in degrees per second": np.radians(spin),
                    "in degrees per second, and in the body's own frame": np.radians(rotate(spin, poses)),
                }
                # Poses cannot show more than half a turn in a frame.
                limit = np.inf if np.linalg.norm(spin, axis=1).max() > np.pi * rate else _WRONG
                fit = _Fit(angular[:, body], rate, _STILL_RADIANS + hop / length)
                fit.check(spin, readings, limit, "angular_velocities", "rad/s, in the world frame")
            if recording.velocities is not None:
                given = recording.velocities[:, body].astype(np.float64)
                readings = _readings(given, poses, rate) | {
                    "in mm/s": given / 1000,
                    "in cm/s": given / 100,
                    "those of the mesh's origin (if that is its centre, state `centres_of_mass`)": given
                    + np.cross(spin, arms[:, body]),
                }
                fit = _Fit(linear[:, body], rate, _STILL_LENGTHS * length + hop)
                fit.check(given, readings, _WRONG, "velocities", "m/s, for the centre of mass in the world frame")


def with_both_velocities(recording: Recording, meshes: Mapping[str, Mesh]) -> Recording:
    """If it states only linear or only angular velocities, the others come from its poses."""
    if (recording.velocities is None) == (recording.angular_velocities is None):
        return recording
    centres = recording.positions + rotate(recording.centres(meshes), recording.quaternions)
    # The inertia would only turn the spin by what half a frame of tumbling does.
    round_bodies = np.broadcast_to(np.eye(3), (recording.num_bodies, 3, 3))
    gravity = np.outer(~recording.is_driven, recording.gravity)
    both = instant_velocities(centres, recording.quaternions, round_bodies, gravity, 1 / recording.frame_rate)
    estimates: dict[str, Any] = {key: track.astype(np.float32) for key, track in zip(VELOCITIES, both, strict=True)}
    estimates.update(recording.details)
    return dataclasses.replace(recording, **estimates)


def _readings(given: Track, quaternions: Float[np.ndarray, "frames 4"], rate: float) -> dict[str, Track]:
    """What linear or angular velocities would be, had they been written in another way."""
    return {"in the body's own frame": rotate(given, quaternions), "per frame, not per second": given * rate}


class _Fit:
    """How well velocities explain the motion from each pose to the next, of which `means` are the velocities."""

    def __init__(self, means: Float[np.ndarray, "steps 3"], rate: float, still: float) -> None:
        self._rate, self._steps = rate, min(max(1, round(_WINDOW * rate)), len(means))
        self._moved = self._summed(means)
        jitter = np.linalg.norm(np.diff(means, n=2, axis=0), axis=1) / rate
        self._still = still + (2 * np.median(jitter) if len(jitter) else 0)

    def check(self, given: Track, readings: Mapping[str, Track], limit: float, name: str, units: str) -> None:
        if (misfit := self._misfit(given)) <= _SUSPECT:
            return
        best, cause = min((self._misfit(reading), cause) for cause, reading in readings.items())
        if best < min(misfit, _WRONG) / 3:
            raise InputError(f"its {name} disagree with its poses, and seem to be {cause}. Give them in {units}.")
        if misfit > limit:
            stated, seen = (
                np.linalg.norm(moved, axis=1).mean() * self._rate / self._steps
                for moved in (self._summed(given[1:]), self._moved)
            )
            raise InputError(
                f"its {name} disagree with its poses: their mean length is {stated:.3g}, and the poses give "
                f"{seen:.3g}. Check their axes and signs, frame_rate and the order of the quaternions. "
                f"Give them in {units}, or leave them out."
            )

    def _misfit(self, velocities: Track) -> float:
        """From 0, where each step's velocity is between those at its ends, to about 1 where they are unrelated."""
        low, high = (self._summed(bound(velocities[:-1], velocities[1:])) for bound in (np.minimum, np.maximum))
        nearest = np.clip(self._moved, low, high)
        motion = np.maximum(np.linalg.norm(self._moved, axis=1), np.linalg.norm(nearest, axis=1))
        errors = np.maximum(np.linalg.norm(self._moved - nearest, axis=1) - self._still, 0)
        # Sums, not squares, so that a tracker's brief glitch does not outweigh the rest.
        return float(errors.sum() / (motion[motion > self._still].sum() + _EVIDENCE * self._still))

    def _summed(self, velocities: Float[np.ndarray, "steps 3"]) -> Float[np.ndarray, "windows 3"]:
        path = np.cumsum(np.pad(velocities, ((1, 0), (0, 0))), axis=0) / self._rate
        return path[self._steps :] - path[: -self._steps]
