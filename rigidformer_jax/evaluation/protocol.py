"""Which frames are given, predicted and scored, and the predictions: a model's rollout, and free flight."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from rigidformer_jax.data.dataset import Dataset
from rigidformer_jax.data.scenes import cut, recorded_drive, recorded_scenes, start_frames
from rigidformer_jax.data.views.observing import NOTHING_SEEN, Observation, Observer, completed
from rigidformer_jax.dynamics.rollout import check_path, run_scenes
from rigidformer_jax.dynamics.step import check_starts, read_batch
from rigidformer_jax.engines.recording import Recording
from rigidformer_jax.errors import InputError, naming
from rigidformer_jax.evaluation.relative import Poses
from rigidformer_jax.geometry.quaternions import rotation_matrix
from rigidformer_jax.geometry.solid import solid_of
from rigidformer_jax.networks.completion.network import Completion
from rigidformer_jax.networks.model import VIEWS, Model, View
from rigidformer_jax.physics import flight
from rigidformer_jax.scene.batch import Batch, as_batch
from rigidformer_jax.scene.body import Body
from rigidformer_jax.scene.environment import Drive
from rigidformer_jax.scene.scene import Scene, check_timing, with_details
from rigidformer_jax.world.segments import starts

STRIDES = (1, 5, 10)
FRAMES = (25, 50, 75, 100, 200, 300, 400)
WARMUP = 4
_SHORTEST_WARMUP = 2
_LATER_FRAMES = tuple(FRAMES[-1] * 2**doublings for doublings in range(1, 8))
# Rollouts shorter than this count as equally long, since another program would cost more than their padding.
_SHORT = 256


class PoseSequence(NamedTuple):
    """The bodies of all scenes in one list. Step k is frame k * stride."""

    positions: Float[np.ndarray, "steps bodies 3"]
    quaternions: Float[np.ndarray, "steps bodies 4"]  # wxyz


@dataclasses.dataclass(frozen=True, eq=False)
class EvalCase:
    """One rollout of every scene that is long enough for it, at one stride."""

    stride: int
    warmup: int
    recordings: tuple[Recording, ...]
    observations: tuple[Observation, ...] = ()  # for a partial view, in which `recordings` have the observed bodies
    to_the_end: bool = False  # of each recording. The benchmark stops at frame 400.
    whole: "EvalCase | None" = None  # if this is one of its `parts`

    @classmethod
    def of(cls, dataset: Dataset, stride: int, warmup: int = WARMUP, *, to_the_end: bool = False) -> "EvalCase":
        recordings = tuple(each for each in dataset.recordings if each.num_frames > warmup * stride)
        return cls(stride, warmup, recordings, to_the_end=to_the_end)

    def viewed(self, observer: Observer, completion: Completion | None) -> "EvalCase":
        """As a camera sees it at the last given frame. Bodies that it misses are left out, and so are empty scenes."""
        observations = observer.at_frame(self.recordings, (self.warmup - 1) * self.stride)
        seen = [
            pair for pair in zip(self.recordings, observations, strict=True) if not pair[1].scene.is_kinematic.all()
        ]
        if not seen:
            raise InputError(f"no body is observed at stride {self.stride}. {NOTHING_SEEN}")
        recordings = tuple(cut(whole, list(each.bodies)) for whole, each in seen)
        observations = [each for _, each in seen]
        observations = observations if completion is None else completed(observations, completion)
        return dataclasses.replace(self, recordings=recordings, observations=tuple(observations))

    @functools.cached_property
    def last_steps(self) -> Int[np.ndarray, " scenes"]:
        """Where each scene ends. The benchmark's end at frame 400, unless the warm-up itself reaches that far."""
        ends = np.array([(recording.num_frames - 1) // self.stride for recording in self.recordings])
        return ends if self.to_the_end else np.minimum(ends, max(FRAMES[-1] // self.stride, self.warmup))

    @functools.cached_property
    def parts(self) -> list["EvalCase"]:
        """Scenes of like length, which are rolled out together, so that none is padded to a far longer one."""
        halvings = np.log2(self.num_steps / np.maximum(self.last_steps + 1, _SHORT)).astype(int).clip(0)
        return [
            dataclasses.replace(
                self,
                recordings=tuple(itertools.compress(self.recordings, halvings == count)),
                observations=tuple(itertools.compress(self.observations, halvings == count)),
                whole=self,
            )
            for count in np.unique(halvings)
        ]

    @property
    def given_frames(self) -> range:
        return range(0, self.warmup * self.stride, self.stride)

    @property
    def num_steps(self) -> int:
        return int(self.last_steps.max()) + 1

    @functools.cached_property
    def bodies(self) -> Int[np.ndarray, " scenes"]:
        return np.array([recording.num_bodies for recording in self.recordings])

    @functools.cached_property
    def is_kinematic(self) -> Bool[np.ndarray, " bodies"]:
        """Those that follow their recorded path, and are not scored."""
        return np.concatenate([recording.is_kinematic for recording in self.recordings])

    @property
    def scored_frames(self) -> list[int]:
        """The benchmark's frames and doublings of its last, and those at which the shortest and longest scene end."""
        if self.whole:
            return self.whole.scored_frames
        predicted = range(self.warmup * self.stride, self.num_steps * self.stride, self.stride)
        ends = {int(self.last_steps.min()) * self.stride, predicted[-1]}
        return sorted(ends.union(frame for frame in (*FRAMES, *_LATER_FRAMES) if frame in predicted))

    @functools.cached_property
    def truth(self) -> PoseSequence:
        return self.sampled((recording.positions, recording.quaternions) for recording in self.recordings)

    def sampled(self, by_scene: Iterable[Poses]) -> PoseSequence:
        """From poses at every frame."""
        frames = slice(0, self.num_steps * self.stride, self.stride)
        return self.joined((positions[frames], quaternions[frames]) for positions, quaternions in by_scene)

    def joined(self, by_scene: Iterable[Poses], dtype: type = np.float64) -> PoseSequence:
        """From poses at every step. The result is NaN after a scene's end."""
        poses = PoseSequence(*(np.full((self.num_steps, self.bodies.sum(), n), np.nan, dtype) for n in (3, 4)))
        for (positions, quaternions), start in zip(by_scene, starts(self.bodies), strict=True):
            own = np.s_[: len(positions), start : start + positions.shape[1]]
            poses.positions[own], poses.quaternions[own] = positions, quaternions
        return poses

    def of_scene(self, poses: PoseSequence, scene: int) -> PoseSequence:
        """The poses of one of `recordings`, up to its end."""
        start = self.bodies[:scene].sum()
        return PoseSequence(*(each[: self.last_steps[scene] + 1, start : start + self.bodies[scene]] for each in poses))

    def drives(self, scenes: Sequence[Scene]) -> Iterator[Drive]:
        """From the end of each scene's warm-up to its own."""
        return map(recorded_drive, self.recordings, scenes, (self.last_steps + 1 - self.warmup).tolist())

    def check(self, model: Model, batch: Batch) -> None:
        """Names the first scene of the warm-up `batch` that the model refuses."""
        drives = self.drives(batch.scenes)
        for recording, scene in zip(self.recordings, batch.scenes, strict=True):
            with naming(f"scene {recording.name} at stride {self.stride}"):
                model.check(scene)
                model.network.limits.check_control(next(drives).controls)


def is_imported(dataset: Dataset) -> bool:
    return dataset.origin.source == "imported"


def is_solver(model: Model | None) -> bool:
    return model is not None and model.network.limits.solver


def strides_of(model: Model | None, dataset: Dataset, asked: Sequence[int] | None = None) -> list[int]:
    """Those asked for, or else all that the weights were trained for. A solver takes recordings frame by frame."""
    if not asked:
        own = STRIDES if model is None else model.strides
        asked = own if own and not (is_solver(model) and is_imported(dataset)) else [1]
    with naming(dataset.title):
        for stride in asked:
            check_timing(stride, dataset.frame_rate)
            if model is not None:
                model.check_timing(stride, dataset.frame_rate)
    return sorted(set(asked))


def warmup_for(dataset: Dataset, stride: int) -> int:
    """The benchmark's four frames, or fewer where they would leave no scene anything to predict."""
    longest = max(recording.num_frames for recording in dataset.recordings)
    return max(_SHORTEST_WARMUP, min(WARMUP, (longest - 1) // stride))


def earliest_warmup(model: Model | None, recordings: Sequence[Recording], view: View = "full") -> int:
    """Recorded velocities are those of the centres of mass, which only a solver that has whole shapes knows."""
    return start_frames(recordings) if is_solver(model) and view == "full" else _SHORTEST_WARMUP


def cases_of(dataset: Dataset, strides: Sequence[int], earliest: int | None = None) -> list[EvalCase]:
    """A case for each stride that leaves some scene a frame to predict.

    Args:
        earliest: the warm-up from which each recording runs to its end. Without it, the protocol is the benchmark's.
    """
    warmup = earliest or warmup_for(dataset, min(strides))
    cases = [EvalCase.of(dataset, stride, warmup, to_the_end=bool(earliest)) for stride in strides]
    if not any(case.recordings for case in cases):
        raise InputError(
            f"{dataset.title}: no scene has the {warmup * min(strides) + 1} frames "
            f"that a prediction at stride {min(strides)} needs."
        )
    for recording in dataset.recordings:
        if recording.is_kinematic.all():
            raise InputError(f"{dataset.title}: all bodies of {recording.name} are kinematic, so none can be scored.")
    return [case for case in cases if case.recordings]


def report_cases(model: Model | None, dataset: Dataset, strides: Sequence[int], view: View) -> list[EvalCase]:
    """What `evaluate` scores: imported recordings whole, and other scenes as the benchmark does."""
    return cases_of(
        dataset, strides, earliest_warmup(model, dataset.recordings, view) if is_imported(dataset) else None
    )


def as_told(recording: Recording, *, solver: bool) -> Recording:
    """A learned network has no input for a body's distribution of mass, or for the floor's coefficients."""
    untold: dict[str, Any] = dict.fromkeys(("centres_of_mass", "inertia", "floor_friction", "floor_restitution"))
    return recording if solver else dataclasses.replace(recording, **untold)


def warmup_batches(dataset: Dataset, cases: Sequence[EvalCase], *, solver: bool = False) -> list[Batch]:
    """The frames that a learned network or a solver is given in each case."""
    if cases[0].observations:
        return [as_batch(list(_observed_scenes(case, solver=solver))) for case in cases]
    held: dict[Recording, list[EvalCase]] = collections.defaultdict(list)
    for case in cases:
        for recording in case.recordings:
            held[recording].append(case)
    scenes: dict[tuple[EvalCase, Recording], Scene] = {}
    for recording, orders in zip(dataset.recordings, dataset.point_orders, strict=True):
        if windows := [case.given_frames for case in held[recording]]:
            own = recorded_scenes(as_told(recording, solver=solver), dataset.meshes, orders, windows)
            scenes |= {(case, recording): scene for case, scene in zip(held[recording], own, strict=True)}
    return [as_batch([scenes[case, recording] for recording in case.recordings]) for case in cases]


class _ObservedScene(Scene):
    """The hulls of two clouds may overlap where the true bodies do not, which is no reason to refuse or to warn."""

    overlap = None


def _observed_scenes(case: EvalCase, *, solver: bool) -> Iterator[Scene]:
    """The observed points ride on the true poses, so a predicted pose is that of the true body too."""
    frames = case.given_frames
    for recording, observation in zip(case.recordings, case.observations, strict=True):
        bodies = []
        for index, (points, properties) in enumerate(zip(observation.points, recording.properties, strict=True)):
            shape, positions = recording.size[index] * points, recording.positions[frames, index].astype(np.float64)
            rotations = rotation_matrix(recording.quaternions[frames, index])
            xyz = (shape @ rotations.mT + positions[:, None]).astype(np.float32)
            bodies.append(
                Body(xyz, shape, xyz[0], np.arange(len(shape)), positions, rotations, properties, solid_of(shape))
            )
        environment = recording.frame_rate, recording.gravity, as_told(recording, solver=solver).floor
        yield _ObservedScene(with_details(bodies, kinematic=recording.is_kinematic), case.stride, *environment)


def view_for(model: Model | None, view: View | None) -> View:
    """Weights that were trained on whole shapes are scored on any view, and others only on their own."""
    own = "full" if model is None else model.view
    if view is not None and view not in VIEWS:
        raise InputError(f"the view is {view!r}, but it must be one of {', '.join(VIEWS)}.")
    if model is not None and own != "full":
        model.check_view(view or own)
    return view or own


def model_poses(model: Model, batch: Batch, case: EvalCase, *, checked: bool = True) -> PoseSequence:
    """Each scene of the warm-up `batch` up to its own end, under its recording's forces and kinematic paths.

    Args:
        checked: makes a rollout that diverges an error. Otherwise it is not finite from there on.
    """
    scenes, drives = read_batch(model, batch).scenes, list(case.drives(batch.scenes))
    for drive in drives:
        model.network.limits.check_control(drive.controls)
    check_starts(model, scenes, slice(-2, None))
    by_scene = []
    paths = run_scenes(model, scenes, slice(-2, None), drives, tune=False)
    for recording, scene, path in zip(case.recordings, scenes, paths, strict=True):
        if checked:
            check_path(path, case.warmup, f"scene {recording.name}")
        given, predicted = (scene.positions, scene.quaternions), (path.positions(scene), path.quaternions)
        by_scene.append(PoseSequence(*map(np.concatenate, zip(given, predicted, strict=True))))
    return case.joined(by_scene, np.float32)


def free_flight(case: EvalCase) -> PoseSequence:
    """Each free body keeps the velocities of the last given step, or of the first, and falls under its gravity."""
    given = max(case.warmup, _SHORTEST_WARMUP)
    positions, quaternions = (track[:given] for track in case.truth)
    gravity = np.repeat([recording.gravity for recording in case.recordings], case.bodies, axis=0)
    time_step = case.stride / case.recordings[0].frame_rate
    seconds = time_step * np.arange(1, case.num_steps - given + 1)[:, None, None]
    mean, angular = flight.mean_velocities(positions[-2:], quaternions[-2:], time_step)
    velocity = flight.velocity_after(mean, gravity, time_step / 2)
    poses = PoseSequence(
        np.concatenate([positions, positions[-1] + flight.displacement(velocity, gravity, seconds)]),
        np.concatenate([quaternions, flight.orientation_after(quaternions[-1], angular, seconds)]),
    )
    for track, truth in zip(poses, case.truth, strict=True):
        track[:, case.is_kinematic] = truth[:, case.is_kinematic]
    return poses
