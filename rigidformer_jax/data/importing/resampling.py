"""Turns poses at uneven times into frames at one rate."""

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int
from scipy.ndimage import uniform_filter1d

from rigidformer_jax.errors import InputError
from rigidformer_jax.geometry.quaternions import normalised
from rigidformer_jax.physics.flight import mean_velocities, orientation_after
from rigidformer_jax.scene.checks import MAX_FRAMES, check_limit

Times = Float[np.ndarray, " n"]

MAX_GAP = 0.1  # s
_BRIDGED_STEPS = 4.5  # Three lost frames in a row are bridged at any rate.
_DRIFT = 3e-4  # by which a tracker's clock may differ from the logger's. NTSC's rates differ from whole ones by 1e-3.
_SAME_TIME = 1e-4  # frames
_SEARCHED_STEPS, _PHASE_STEPS = 256, 64
# Where a beat is sought, in frames for each usual step, and how well the times must keep to it, from 0 to 1.
# The second is for a file that has lost most of its frames.
_BANDS = ((0.7, 1.5, 0.9), (1.5, 3.2, 0.9), (0.7, 1.5, 0.3))


class Samples(NamedTuple):
    """One body's poses, and the lines of the file that they come from."""

    times: Times
    positions: Float[np.ndarray, "n 3"]
    quaternions: Float[np.ndarray, "n 4"]
    lines: Int[np.ndarray, " n"]

    @property
    def poses(self) -> Float[np.ndarray, "n 7"]:
        return np.hstack([self.positions, self.quaternions])

    def at(self, rows: np.ndarray) -> "Samples":
        return Samples(*(values[rows] for values in self))


class Clock(NamedTuple):
    """The steady rate behind some times."""

    rate: float
    error: float  # within which `rate` is known
    frames: Int[np.ndarray, " n"] | None  # each time's frame, if they keep to a beat

    @classmethod
    def of(cls, times: Times) -> Self:
        steps = np.diff(times)
        if (frames := _frames(times)) is not None:
            period = np.polyfit(frames, times - times[0], 1)[0]
            error = np.std(times - period * frames) / (np.std(frames) * math.sqrt(len(frames) - 2))
        else:
            usual = steps[steps < 2 * np.median(steps)]
            period, error = usual.mean(), usual.std() / math.sqrt(len(usual))
        return cls(1 / period, max(4 * error / period, _DRIFT) / period, frames)

    @property
    def nominal(self) -> float:
        """The plainest rate that the times admit."""
        plain = (round(self.rate, -1), round(self.rate), round(self.rate * 1.001) / 1.001)
        rounded = (float(f"{self.rate:.{digits}g}") for digits in (3, 4, 5))
        return float(next(rate for rate in (*plain, *rounded) if rate and self.admits(rate)))

    def admits(self, rate: float) -> bool:
        return abs(rate - self.rate) <= self.error


def usual_rate(bodies: Sequence[Samples]) -> float:
    """The nominal rate at which most poses were recorded. All bodies that admit it refine it together."""
    clocks = [Clock.of(samples.times) for samples in bodies]
    votes: collections.Counter[float] = collections.Counter()
    for clock, samples in zip(clocks, bodies, strict=True):
        votes[clock.nominal] += len(samples.times)
    winner = max(votes, key=votes.__getitem__)
    rates, errors = np.array([clock[:2] for clock in clocks if clock.admits(winner)]).T
    error = max(np.sum(errors**-2) ** -0.5, _DRIFT * winner)
    return Clock(np.average(rates, weights=errors**-2), error, None).nominal


def _frames(times: Times) -> Int[np.ndarray, " n"] | None:
    """Finds the frequency at which the first times are most in phase, and follows that phase through the rest."""
    usual = np.median(np.diff(times))
    first = times[times < times[0] + _SEARCHED_STEPS * usual] - times[0]
    for low, high, coherence in _BANDS:
        rates = np.arange(low / usual, high / usual, 1 / (8 * max(first[-1], usual)))
        # Whole milliseconds keep to 520 Hz exactly as well as to 480 Hz, so the lower rate is slightly preferred.
        rate = rates[(np.abs(np.exp(2j * np.pi * np.outer(rates, first)).sum(axis=1)) * rates**-0.2).argmax()]
        beats = (times - times[0]) * rate
        phase = uniform_filter1d(np.exp(2j * np.pi * beats), _PHASE_STEPS)
        nearest = np.round(beats - np.unwrap(np.angle(phase)) / (2 * np.pi)).astype(int)
        # Frames that arrive together were captured one after the other.
        count = np.arange(len(times))
        frames = np.minimum.accumulate((nearest - count)[::-1])[::-1] + count
        # A few times keep to some beat by chance, and rounded ones to that of their last digit.
        is_beat = np.abs(phase).mean() > np.clip(2.7 / math.sqrt(len(times)), coherence, 0.9)
        if is_beat and np.mean(np.diff(frames) == 1) > 0.1 and np.mean(frames != nearest) < 0.2:
            return frames - frames[0]
    return None


def check_gaps(samples: Samples, max_gap: float) -> None:
    steps = np.diff(samples.times)
    is_long = steps > max(max_gap * (1 + _SAME_TIME), _BRIDGED_STEPS * np.median(steps))
    # An interpolation takes the short way round.
    spins = np.pad(np.linalg.norm(_spins(samples), axis=1), 1)
    is_aliased = np.minimum(spins[:-2], spins[2:]) * steps > np.pi
    if (wrong := is_long | is_aliased).any():
        gap = wrong.argmax()
        advice = (
            f'to interpolate across it, set "max_gap" in the setup file, which is now {max_gap:g} s'
            if not is_aliased[gap]
            else "fill it in the tracker's software, since the body makes more than half a turn in it"
        )
        raise InputError(
            f"it has no pose for {steps[gap]:.4g} s, between lines {samples.lines[gap]} and {samples.lines[gap + 1]}. "
            f"Split the file at this gap, or {advice}."
        )


def resample(
    bodies: Sequence[Samples], rate: float
) -> tuple[Float[np.ndarray, "frames bodies 3"], Float[np.ndarray, "frames bodies 4"]]:
    """The poses at this rate, from when all bodies have been seen until the first is seen no more."""
    timed: list[Samples] = []
    for samples in bodies:
        timed.append(samples._replace(times=_capture_times(samples, rate, timed[0].times[0] if timed else None)))
    start, end = max(own.times[0] for own in timed), min(own.times[-1] for own in timed)
    if end <= start:
        raise InputError("its bodies are never seen at the same time.")
    frames = math.floor(min((end - start) * rate, 2**53) + _SAME_TIME) + 1
    check_limit(frames, MAX_FRAMES, f"frames at {rate:g} Hz")
    poses = [_poses_at(own, start + np.arange(frames) / rate, _SAME_TIME / rate) for own in timed]
    return np.stack([own[0] for own in poses], axis=1), np.stack([own[1] for own in poses], axis=1)


def _capture_times(samples: Samples, rate: float, beat: float | None) -> Times:
    """Uneven times may be true, or those at which even frames arrived, or rounded. The smoother motion tells.

    `beat` is a time at which another body was captured.
    """
    clock = Clock.of(samples.times)
    if clock.frames is None:
        return samples.times
    rate = rate if clock.admits(rate) else clock.nominal
    delays = samples.times - clock.frames / rate
    start = delays.mean()
    if beat is not None and abs(shift := math.remainder(start - beat, 1 / rate)) <= delays.std():
        start -= shift
    even, poses = start + clock.frames / rate, samples.poses

    def roughness(times: Times) -> float:
        # The root keeps impacts from outweighing the rest.
        return np.sqrt(np.linalg.norm(np.diff(_curvatures(times, poses), axis=0), axis=1)).sum()

    is_even = np.ptp(delays) * rate < 10 * _SAME_TIME or roughness(even) <= roughness(samples.times)
    return even if is_even else samples.times


def _poses_at(
    samples: Samples, times: Times, tolerance: float
) -> tuple[Float[np.ndarray, "frames 3"], Float[np.ndarray, "frames 4"]]:
    """A sample within `tolerance` of a time is taken as it is."""
    last = np.maximum(np.searchsorted(samples.times, times + tolerance, side="right") - 1, 0)
    step = np.minimum(last, len(samples.times) - 2)
    is_sampled = (times - samples.times[last] <= tolerance)[:, None]
    turned = orientation_after(samples.quaternions[step], _spins(samples)[step], (times - samples.times[step])[:, None])
    wxyz = np.where(is_sampled, samples.quaternions[last], turned)
    wxyz = np.where(np.abs(np.linalg.norm(wxyz, axis=1, keepdims=True) - 1) < 1e-6, wxyz, normalised(wxyz))
    return np.where(is_sampled, samples.positions[last], _positions_at(samples, times, step)), wxyz


def _spins(samples: Samples) -> Float[np.ndarray, "steps 3"]:
    return mean_velocities(samples.positions, samples.quaternions, np.diff(samples.times)[:, None])[1]


def _curvatures(times: Times, values: Float[np.ndarray, "n width"]) -> Float[np.ndarray, "n-2 width"]:
    """Half the acceleration of the parabola through each three samples."""
    slopes = np.diff(values, axis=0) / np.diff(times)[:, None]
    return np.diff(slopes, axis=0) / (times[2:] - times[:-2])[:, None]


def _positions_at(samples: Samples, times: Times, step: Int[np.ndarray, " frames"]) -> Float[np.ndarray, "frames 3"]:
    """Along parabolas, which is exact in free flight. Time i lies between the samples `step[i]` and `step[i] + 1`.

    A step takes the straighter of the two parabolas through its ends, and so none that spans an impact nearby (ENO
    interpolation). If the impact is within the step, the parabolas before and after it are continued until they meet.
    """
    t, x = samples.times, samples.positions
    curvatures = _curvatures(t, x)
    bends = np.linalg.norm(curvatures, axis=1)

    def parabola(first: np.ndarray, at: Times) -> Float[np.ndarray, "frames 3"]:
        since, span = (at - t[first])[:, None], (t[first + 1] - t[first])[:, None]
        return x[first] + since * ((x[first + 1] - x[first]) / span + (since - span) * curvatures[first])

    before, left, right, after = (np.clip(step + shift, 0, len(bends) - 1) for shift in (-2, -1, 0, 1))
    smooth = parabola(np.where(bends[left] <= bends[right], left, right), times)

    start, end = (parabola(before, t[at]) - parabola(after, t[at]) for at in (step, step + 1))
    change = np.linalg.norm(end - start, axis=1)
    fraction = np.sum(start * (start - end), axis=1) / np.maximum(change**2, np.finfo(float).tiny)
    meet = np.linalg.norm(start + fraction[:, None] * (end - start), axis=1) < 0.2 * change
    is_impact = meet & (fraction > 0) & (fraction < 1) & (before + 3 == after)
    is_impact &= np.maximum(bends[before], bends[after]) < np.maximum(bends[left], bends[right]) / 2
    is_early = times < t[step] + fraction * (t[step + 1] - t[step])
    return np.where(is_impact[:, None], parabola(np.where(is_early, before, after), times), smooth)
