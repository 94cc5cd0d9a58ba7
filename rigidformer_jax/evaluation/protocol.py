"""Which frames are given, predicted and scored, and the predictions: a model's rollout, and free flight."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from rigidformer_jax.data.dataset import Dataset
from rigidformer_jax.data.views.observing import NOTHING_SEEN, Observation, Observer, completed, cut
from rigidformer_jax.dynamics.rollout import Diverged, rollout
from rigidformer_jax.dynamics.trajectory import Trajectory
from rigidformer_jax.engines.recording import Recording
from rigidformer_jax.errors import InputError, naming
from rigidformer_jax.geometry.quaternions import rotation_matrix
from rigidformer_jax.geometry.solid import solid_of, solid_of_mesh
from rigidformer_jax.networks.completion.network import Completion
from rigidformer_jax.networks.model import VIEWS, Model, View
from rigidformer_jax.physics import flight
from rigidformer_jax.scene.batch import Batch, as_batch
from rigidformer_jax.scene.body import Body
from rigidformer_jax.scene.scene import Scene
from rigidformer_jax.world.segments import starts

STRIDES = (1, 5, 10)
FRAMES = (25, 50, 75, 100, 200, 300, 400)
WARMUP = 4
_SHORTEST_WARMUP = 2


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

    @classmethod
    def of(cls, dataset: Dataset, stride: int, warmup: int = WARMUP) -> "EvalCase":
        return cls(stride, warmup, tuple(each for each in dataset.recordings if each.num_frames > warmup * stride))

    def viewed(self, observer: Observer, completion: Completion | None) -> "EvalCase":
        """As a camera sees it at the last given frame. Bodies that it misses are left out, and so are empty scenes."""
        observations = observer.at_frame(self.recordings, (self.warmup - 1) * self.stride)
        seen = [pair for pair in zip(self.recordings, observations, strict=True) if len(pair[1].bodies)]
        if not seen:
            raise InputError(f"no body is observed at stride {self.stride}. {NOTHING_SEEN}")
        recordings = tuple(cut(whole, list(each.bodies)) for whole, each in seen)
        observations = [each for _, each in seen]
        observations = observations if completion is None else completed(observations, completion)
        return EvalCase(self.stride, self.warmup, recordings, tuple(observations))

    @functools.cached_property
    def last_steps(self) -> Int[np.ndarray, " scenes"]:
        """Where each scene ends. Nothing after frame 400 is scored, unless the warm-up itself reaches that far."""
        ends = np.array([(recording.num_frames - 1) // self.stride for recording in self.recordings])
        return np.minimum(ends, max(FRAMES[-1] // self.stride, self.warmup))

    @property
    def num_steps(self) -> int:
        return int(self.last_steps.max()) + 1

    @functools.cached_property
    def bodies(self) -> Int[np.ndarray, " scenes"]:
        return np.array([recording.num_bodies for recording in self.recordings])

    @property
    def scored_frames(self) -> list[int]:
        """The benchmark's frames that are predicted, and those at which the shortest and the longest scene end."""
        predicted = range(self.warmup * self.stride, self.num_steps * self.stride, self.stride)
        ends = {int(self.last_steps.min()) * self.stride, predicted[-1]}
        return sorted(ends.union(frame for frame in FRAMES if frame in predicted))

    @functools.cached_property
    def truth(self) -> PoseSequence:
        """NaN after a scene's end."""
        positions, quaternions = (np.full((self.num_steps, self.bodies.sum(), n), np.nan) for n in (3, 4))
        frames = slice(0, self.num_steps * self.stride, self.stride)
        for recording, start in zip(self.recordings, starts(self.bodies), strict=True):
            own = np.s_[: len(recording.positions[frames]), start : start + recording.num_bodies]
            positions[own], quaternions[own] = recording.positions[frames], recording.quaternions[frames]
        return PoseSequence(positions, quaternions)

    def of_scene(self, poses: PoseSequence, scene: int) -> PoseSequence:
        """The poses of one of `recordings`, up to its end."""
        start = self.bodies[:scene].sum()
        return PoseSequence(*(each[: self.last_steps[scene] + 1, start : start + self.bodies[scene]] for each in poses))

    def check(self, model: Model, batch: Batch) -> None:
        """Names the first scene of the warm-up `batch` that the model refuses."""
        for recording, scene in zip(self.recordings, batch.scenes, strict=True):
            with naming(f"scene {recording.name} at stride {self.stride}"):
                model.check(scene)


def strides_of(model: Model | None) -> list[int]:
    if model is not None and not model.strides:
        model.check_timing(STRIDES[0], model.frame_rate)
    return sorted(set(STRIDES if model is None else model.strides))


def warmup_for(dataset: Dataset, stride: int) -> int:
    """The protocol's four frames, or fewer where they would leave no scene anything to predict."""
    longest = max(recording.num_frames for recording in dataset.recordings)
    return max(_SHORTEST_WARMUP, min(WARMUP, (longest - 1) // stride))


def cases_of(dataset: Dataset, strides: Sequence[int]) -> list[EvalCase]:
    """A case for each stride that leaves some scene a frame to predict."""
    warmup = warmup_for(dataset, min(strides))
    cases = [case for stride in strides if (case := EvalCase.of(dataset, stride, warmup)).recordings]
    if not cases:
        raise InputError(
            f"{dataset.title}: no scene has the {warmup * min(strides) + 1} frames "
            f"that a prediction at stride {min(strides)} needs."
        )
    return cases


def warmup_batches(dataset: Dataset, cases: Sequence[EvalCase]) -> list[Batch]:
    """The frames that the model is given in each case. Posing a mesh once for all cases saves most of the time."""
    if cases[0].observations:
        return [as_batch(list(_observed_scenes(case))) for case in cases]
    scenes: dict[EvalCase, list[Scene]] = {case: [] for case in cases}
    for recording, orders in zip(dataset.recordings, dataset.point_orders, strict=True):
        if not (held := [case for case in cases if recording in case.recordings]):
            continue
        frames = [step * case.stride for case in held for step in range(case.warmup)]
        meshes = [dataset.meshes[shape] for shape in recording.shape]
        points = [recording.world_points(body, mesh, frames) for body, mesh in enumerate(meshes)]
        solids = [solid_of_mesh(mesh).scaled(size) for mesh, size in zip(meshes, recording.size, strict=True)]
        positions = recording.positions[frames].astype(np.float64)
        rotations = rotation_matrix(recording.quaternions[frames])
        shapes = [(xyz[0] - positions[0, i]) @ rotations[0, i] for i, xyz in enumerate(points)]
        physical, at = recording.properties, slice(0, 0)
        for case in held:
            at = slice(at.stop, at.stop + case.warmup)
            # Not through `make_body`: posed meshes are rigid already, and it refuses anchors that training accepts.
            bodies = (
                Body(xyz[at], shapes[i], xyz[0], orders[i], positions[at, i], rotations[at, i], physical[i], solids[i])
                for i, xyz in enumerate(points)
            )
            scenes[case].append(Scene(tuple(bodies), case.stride, recording.frame_rate))
    return [as_batch(each) for each in scenes.values()]


class _ObservedScene(Scene):
    """The hulls of two clouds may overlap where the true bodies do not, which is no reason to refuse or to warn."""

    overlap = None


def _observed_scenes(case: EvalCase) -> Iterator[Scene]:
    """The observed points ride on the true poses, so a predicted pose is that of the true body too."""
    frames = slice(0, case.warmup * case.stride, case.stride)
    for recording, observation in zip(case.recordings, case.observations, strict=True):
        bodies = []
        for index, (points, properties) in enumerate(zip(observation.points, recording.properties, strict=True)):
            shape, positions = recording.size[index] * points, recording.positions[frames, index].astype(np.float64)
            rotations = rotation_matrix(recording.quaternions[frames, index])
            xyz = (shape @ rotations.mT + positions[:, None]).astype(np.float32)
            bodies.append(
                Body(xyz, shape, xyz[0], np.arange(len(shape)), positions, rotations, properties, solid_of(shape))
            )
        yield _ObservedScene(tuple(bodies), case.stride, recording.frame_rate)


def view_for(model: Model | None, view: View | None) -> View:
    """Weights that were trained on whole shapes are scored on any view, and others only on their own."""
    own = "full" if model is None else model.view
    if view is not None and view not in VIEWS:
        raise InputError(f"the view is {view!r}, but it must be one of {', '.join(VIEWS)}.")
    if model is not None and own != "full":
        model.check_view(view or own)
    return view or own


def model_poses(model: Model, batch: Batch, case: EvalCase) -> PoseSequence:
    trajectory = rollout(model, batch, case.num_steps)
    return PoseSequence(without_padding(trajectory, "positions"), without_padding(trajectory, "quaternions"))


def without_padding(trajectory: Trajectory, key: str) -> Float[np.ndarray, "steps bodies n"]:
    values = trajectory[key].swapaxes(0, 1)[:, trajectory.valid_obj_mask]
    if not np.isfinite(values).all():
        raise Diverged(f"the rollout's {key} are not finite: the weights cannot handle this input.")
    return values


def free_flight(case: EvalCase) -> PoseSequence:
    """Each body keeps the velocities of the warm-up's last step, and falls under its scene's gravity."""
    positions, quaternions = (track[: case.warmup] for track in case.truth)
    gravity = np.repeat([recording.gravity for recording in case.recordings], case.bodies, axis=0)
    time_step = case.stride / case.recordings[0].frame_rate
    seconds = time_step * np.arange(1, case.num_steps - case.warmup + 1)[:, None, None]
    mean, angular = flight.mean_velocities(positions[-2:], quaternions[-2:], time_step)
    velocity = flight.velocity_after(mean, gravity, time_step / 2)
    return PoseSequence(
        np.concatenate([positions, positions[-1] + flight.displacement(velocity, gravity, seconds)]),
        np.concatenate([quaternions, flight.orientation_after(quaternions[-1], angular, seconds)]),
    )
