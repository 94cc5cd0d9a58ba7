"""Adds the hidden side to the points that a camera has seen."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, overload

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from numpy.typing import ArrayLike

from rigidformer_jax.errors import InputError, naming
from rigidformer_jax.geometry.camera import FEWEST_POINTS, candidates
from rigidformer_jax.geometry.thinning import padded_batches, thin
from rigidformer_jax.networks.completion.network import Completion, ViewFrames
from rigidformer_jax.networks.model import Model
from rigidformer_jax.networks.network import Mode
from rigidformer_jax.networks.weights import load_weights
from rigidformer_jax.scene.body import fit_frames
from rigidformer_jax.scene.checks import as_array, check_finite, is_collinear, shaped
from rigidformer_jax.scene.environment import FLOOR, Floor

# What the benchmark's views cover, in metres: how far the seen points reach from their mean, its height above the
# floor, and its distance from the camera.
_REACH, _HEIGHT, _DISTANCE = (0.4, 1.3), 4.0, (8.0, 16.0)


class Completed(NamedTuple):
    hidden: Float[np.ndarray, "m 3"]  # the predicted points
    order: Int[np.ndarray, " kept"]  # farthest first, among the seen points and then those


@functools.cache
def bundled_completion() -> Model:
    with jax.core.eval_context():
        return load_weights(Path(__file__).parents[2] / "bundled" / "completion.safetensors")


def completion_network(model: Model | None) -> Completion:
    """That of `model`, or the bundled one."""
    model = bundled_completion() if model is None else model
    if not isinstance(model, Model):
        raise InputError(f"completion needs weights as `load` returns them, not a {type(model).__name__}.")
    if not isinstance(model.network, Completion):
        raise InputError(f"completion needs the weights of a completion network, not of a {model.network.kind} one.")
    return model.network


@jax.jit
def _surface(network: Completion, seen: Array, real: Bool[Array, "B n"], viewpoint: Array) -> Array:
    return network.surface(seen, real, viewpoint, Mode("highest"))


def predict_surfaces(
    network: Completion, clouds: Sequence[Float[np.ndarray, "n 3"]], eyes: Float[np.ndarray, "B 3"]
) -> Float[np.ndarray, "B output_points 3"]:
    """For seen points in farthest-point order. All is in the world, whose floor is z = 0."""
    frames = ViewFrames.of(np.array([cloud.mean(axis=0) for cloud in clouds]), eyes)
    length = network.config.input_points
    inputs = [(cloud[:length] - origin) @ axes for cloud, origin, axes in zip(clouds, *frames[:2], strict=True)]
    surfaces = np.empty((len(clouds), network.config.output_points, 3))
    for indices, seen, real in padded_batches(inputs, length):
        viewpoint = np.resize(frames.viewpoint[indices].astype(np.float32), (len(seen), 3))
        surfaces[indices] = np.asarray(_surface(network, seen, real, viewpoint))[: len(indices)]
    if not np.isfinite(surfaces).all():
        raise InputError("the completed points are not finite: the weights cannot handle this input.")
    return frames.to_world(surfaces)


def complete_clouds(
    network: Completion, clouds: Sequence[Float[np.ndarray, "n 3"]], eyes: Float[np.ndarray, "B 3"]
) -> list[Completed]:
    """Takes what `predict_surfaces` does. A point that is predicted under the floor is raised onto it."""
    surfaces = np.maximum(predict_surfaces(network, clouds, eyes), [-np.inf, -np.inf, 0])
    unions = [np.concatenate(both) - both[0][0] for both in zip(clouds, surfaces, strict=True)]
    return list(map(Completed, surfaces, thin(unions)))


@overload
def complete(
    points: np.ndarray, eye: ArrayLike, *, model: Model | None = None, floor: Floor | None = FLOOR
) -> np.ndarray: ...
@overload
def complete(
    points: Sequence[ArrayLike], eye: ArrayLike, *, model: Model | None = None, floor: Floor | None = FLOOR
) -> list[np.ndarray]: ...
def complete(
    points: ArrayLike | Sequence[ArrayLike], eye: ArrayLike, *, model: Model | None = None, floor: Floor | None = FLOOR
) -> np.ndarray | list[np.ndarray]:
    """Adds the hidden side to the points that a depth camera sees of a body, for `Scene.from_points`.

    Args:
        points: one body's seen points [points, 3], or their paths [frames, points, 3], in m, in the world with z up.
            A path is completed at its last frame, and the new points move with it. A list holds several bodies.
        eye: [3], where the camera is at that frame, in m.
        model: completion weights from `load`. The bundled ones by default.
        floor: no point is predicted under it.

    Returns:
        The same form, with up to 1,024 points for each body, farthest first: a choice of the seen ones, unchanged, and
        of the predicted ones.

    Raises:
        InputError: if a body has fewer than 16 points, or they are not finite, on one line, or under the floor.
    """
    network, eye = completion_network(model), shaped(eye, (3,), "eye").astype(np.float64)
    check_finite(eye, "eye")
    if not (floor is None or isinstance(floor, Floor)):
        raise InputError(f"floor must be a Floor or None, not a {type(floor).__name__}.")
    is_list = isinstance(points, list | tuple) and len(points) > 0 and as_array(points[0], "body 0").shape != (3,)
    bodies = []
    for index, body in enumerate(points if is_list else [points]):  # type: ignore[arg-type]
        with naming(f"body {index}" if is_list else ""):
            bodies.append(_checked(body, eye, floor))

    paths = [body.reshape(-1, *body.shape[-2:]) for body in bodies]
    paths = [path[:, candidates(path.shape[1], np.random.default_rng(0))] for path in paths]
    orders = thin([path[-1] - path[-1, 0] for path in paths])
    paths = [path[:, order] for path, order in zip(paths, orders, strict=True)]
    origins, scales, eyes = zip(*(_like_the_benchmark(path[-1], eye, floor) for path in paths), strict=True)
    clouds = [scale * (path[-1] - origin) for path, origin, scale in zip(paths, origins, scales, strict=True)]
    results = []
    for index, (hidden, order) in enumerate(complete_clouds(network, clouds, np.array(eyes))):
        path, body = paths[index], bodies[index]
        moved = _carried(hidden / scales[index] + origins[index], path)
        whole = np.concatenate([path, moved], axis=1, dtype=body.dtype)[:, order]
        results.append(whole if body.ndim == 3 else whole[0])
    return results if is_list else results[0]


def _carried(points: Float[np.ndarray, "m 3"], path: Float[np.ndarray, "T n 3"]) -> Float[np.ndarray, "T m 3"]:
    """Points of the last frame in every frame, by the rigid fit of the path."""
    centres, rotations, _ = fit_frames(path[-1], path)
    return (points - centres[-1]) @ rotations.mT + centres[:, None]


def _checked(points: object, eye: Float[np.ndarray, "3"], floor: Floor | None) -> Float[np.ndarray, "... n 3"]:
    body = as_array(points, "points")
    if body.size and (body.ndim not in (2, 3) or body.shape[-1] != 3):
        raise InputError(f"points has shape {list(body.shape)}, but [points, 3] or [frames, points, 3] is needed.")
    if (count := body.size and body.shape[-2]) < FEWEST_POINTS:
        raise InputError(f"it has {count} seen points, but completion needs at least {FEWEST_POINTS}. Leave it out.")
    check_finite(body, "points", *("frame", "point")[3 - body.ndim :])
    last = body[-1] if body.ndim == 3 else body
    if is_collinear(last):
        raise InputError("its seen points lie on one line, which says nothing of its shape.")
    mean = last.mean(axis=0, dtype=np.float64)
    reach = np.linalg.norm(last - mean, axis=1).max()
    if floor is not None and mean[2] < floor.height - 0.1 * reach:
        raise InputError(
            f"its points lie under the floor, at z = {mean[2]:.3g}. Give them in the world with z up, and not in the "
            "camera's frame, or pass the right floor."
        )
    if np.linalg.norm(eye - mean) < 0.1 * reach:
        raise InputError("the eye is in the middle of its points. Give the camera's position, in the same frame.")
    return body.astype(np.float64 if body.dtype == np.float64 else np.float32)


def _like_the_benchmark(
    seen: Float[np.ndarray, "n 3"], eye: Float[np.ndarray, "3"], floor: Floor | None
) -> tuple[Float[np.ndarray, "3"], float, Float[np.ndarray, "3"]]:
    """An origin and a scale that bring a body of any size into the range of the training views, and the eye there."""
    mean = seen.mean(axis=0, dtype=np.float64)
    reach, distance = np.linalg.norm(seen - mean, axis=1).max(), np.linalg.norm(eye - mean)
    scale = float(np.clip(reach, *_REACH) / reach)
    height = _HEIGHT if floor is None else min(_HEIGHT, scale * (mean[2] - floor.height))
    towards_eye = (eye - mean) / distance * np.clip(scale * distance, *_DISTANCE)
    return mean - [0, 0, height / scale], scale, np.array([0, 0, height]) + towards_eye
