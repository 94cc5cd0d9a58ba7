"""What can be scored: a model's rollout, and free flight."""

from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Float
from scipy.spatial.transform import Rotation

from rigidformer_jax.data.dataset import Dataset
from rigidformer_jax.dynamics.rollout import Diverged, rollout
from rigidformer_jax.dynamics.trajectory import Trajectory
from rigidformer_jax.errors import naming
from rigidformer_jax.evaluation.protocol import EvalCase, Poses
from rigidformer_jax.geometry.quaternions import conjugate, product, rotation_matrix
from rigidformer_jax.geometry.solid import solid_of_mesh
from rigidformer_jax.networks.model import Model
from rigidformer_jax.scene.batch import Batch, as_batch
from rigidformer_jax.scene.body import Body
from rigidformer_jax.scene.scene import Scene


def warmup_batches(dataset: Dataset, trials: Sequence[EvalCase]) -> list[Batch]:
    """The frames that the model is given in each trial. Posing a mesh once for all trials saves most of the time."""
    scenes: dict[EvalCase, list[Scene]] = {trial: [] for trial in trials}
    for index in range(len(dataset.recordings)):
        if own := [trial for trial in trials if index in trial.scenes]:
            for trial, scene in zip(own, _scenes(dataset, index, own), strict=True):
                scenes[trial].append(scene)
    return [as_batch(each) for each in scenes.values()]


def _scenes(dataset: Dataset, index: int, trials: Sequence[EvalCase]) -> Iterator[Scene]:
    recording, orders = dataset.recordings[index], dataset.point_orders[index]
    frames = [entry * trial.stride for trial in trials for entry in range(trial.warmup)]
    points = [recording.world_points(body, dataset.meshes[shape], frames) for body, shape in enumerate(recording.shape)]
    origin, turn = recording.positions[frames].astype(np.float64), rotation_matrix(recording.quaternions[frames])
    shapes = zip(recording.shape, recording.size, strict=True)
    solids = [solid_of_mesh(dataset.meshes[shape]).scaled(size) for shape, size in shapes]
    properties = recording.properties
    given = slice(0, 0)
    for trial in trials:
        given = slice(given.stop, given.stop + trial.warmup)
        # Not through `make_body`: posed meshes are rigid already, and it refuses anchors that training accepts.
        bodies = (
            Body(own[given], own[given], own[0], orders[i], origin[given, i], turn[given, i], properties[i], solids[i])
            for i, own in enumerate(points)
        )
        yield Scene(tuple(bodies), trial.stride, recording.frame_rate)


def check_batch(model: Model, batch: Batch, trial: EvalCase) -> None:
    """Names the first scene that the model refuses."""
    for recording, scene in zip(trial.recordings, batch.scenes, strict=True):
        with naming(f"scene {recording.name} at stride {trial.stride}"):
            model.check(scene)


def model_poses(model: Model, batch: Batch, trial: EvalCase) -> Poses:
    trajectory = rollout(model, batch, trial.num_entries)
    return Poses(in_one_list(trajectory, "positions"), in_one_list(trajectory, "quaternions"))


def in_one_list(trajectory: Trajectory, key: str) -> Float[np.ndarray, "entries bodies n"]:
    values = trajectory[key].swapaxes(0, 1)[:, trajectory.valid_obj_mask]
    if not np.isfinite(values).all():
        raise Diverged(f"the rollout's {key} are not finite: the weights cannot handle this input.")
    return values


def free_flight(trial: EvalCase) -> Poses:
    """Each body keeps the velocity and the spin of the warm-up's last step, and falls under its scene's gravity."""
    positions, quaternions = (track[: trial.warmup] for track in trial.truth)
    steps = np.arange(1, trial.num_entries - trial.warmup + 1)[:, None, None]
    gravity = np.repeat([recording.gravity for recording in trial.recordings], trial.bodies, axis=0)
    fall = gravity * (trial.stride / trial.recordings[0].frame_rate) ** 2
    # The closed form of p_next = 2 p - p_prev + fall.
    flown = positions[-1] + steps * (positions[-1] - positions[-2]) + steps * (steps + 1) / 2 * fall

    spin = Rotation.from_quat(product(quaternions[-1], conjugate(quaternions[-2])), scalar_first=True).as_rotvec()
    turns = Rotation.from_rotvec(steps * spin).as_quat(scalar_first=True)
    return Poses(np.concatenate([positions, flown]), np.concatenate([quaternions, product(turns, quaternions[-1])]))
