"""Fits bodies' friction, restitution, mass and inertia, so that the solver's short rollouts follow recordings."""

import collections
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from rigidformer_jax.backend import map_on_cores, quick_options, solver_device
from rigidformer_jax.data.dataset import Dataset
from rigidformer_jax.data.sampling.rollouts import RolloutPacker, Rollouts, RolloutSampler, RolloutSettings
from rigidformer_jax.data.sampling.solver_packing import ColliderPacker
from rigidformer_jax.data.sampling.tracks import Tracks, Windows
from rigidformer_jax.errors import InputError
from rigidformer_jax.networks.hybrid.network import Hybrid, HybridConfig
from rigidformer_jax.networks.network import Mode
from rigidformer_jax.training.finetuning import natural_stride
from rigidformer_jax.training.fitting import Problem, Residuals, Vector
from rigidformer_jax.training.prefetcher import plan_capacities
from rigidformer_jax.training.rollouts import residuals
from rigidformer_jax.world.layout import Placement

# The columns of a table of bodies that each property has. The inertia's are the principal moments over the mass.
_COLUMNS = {"friction": (0,), "restitution": (1,), "mass": (2,), "inertia": (3, 4, 5)}
MAX_PARAMETERS = 48
_STEPS, _MOST_BODY_WINDOWS, _BATCH_BODIES = 32, 512, 32
# A recording's errors are not independent, so each counts as one observation. Past some tens of them, what the solver
# gets wrong in all alike matters more than chance does.
_HALF_CHI_SQUARED, _LEAST_TOLERANCE = 1.92, 0.05
_LOST = 100.0  # the residual where the solver has passed a limit


@dataclasses.dataclass(frozen=True)
class Estimate:
    """One property of one body, in SI units.

    Attributes:
        body: its shape's name, with a number if several bodies have that shape.
        name: "friction", "restitution", "mass" or "inertia". Principal moments that differ are "inertia 1", from the
            least up, to "inertia 3".
        low: with `high`, the interval of values that fit about as well as `value`.
        determined: False if that interval is too wide to be of use. `value` is then one of many that fit.
        stated: what the recordings say.
    """

    body: str
    name: str
    value: float
    low: float
    high: float
    determined: bool
    stated: float


@dataclasses.dataclass(frozen=True)
class Identification:
    """What `identify` found. `result["crate", "friction"]` gives one of the `estimates`.

    Attributes:
        reference: the body whose stated mass the other masses are measured by, if no force tells their scale.
        before: the mean errors of the short rollouts with the stated values, in % of a body's size and in degrees.
        after: likewise, with the fitted ones.
    """

    estimates: tuple[Estimate, ...]
    reference: str | None
    before: tuple[float, float]
    after: tuple[float, float]

    def __getitem__(self, key: tuple[str, str]) -> Estimate:
        return {(each.body, each.name): each for each in self.estimates}[key]


_Batch = tuple[Rollouts, Int[Array, " O"]]  # with the distinct body in each slot


class _Parameter(NamedTuple):
    body: int
    name: str
    columns: tuple[int, ...]


def identify(
    recordings: Dataset | Sequence[Dataset], fit: Sequence[str] = ("friction", "restitution")
) -> Identification:
    """Finds the properties with which `hybrid`, with no correction, follows recordings best.

    Bodies of different recordings are taken for one if they have the same shape, size and stated properties. The
    floor keeps its stated coefficients, which multiply the bodies'.

    Args:
        recordings: one or more splits, from `open_dataset`.
        fit: any of "friction", "restitution", "mass" and "inertia". The others stay as they are stated.

    Raises:
        InputError: for an unknown property, too many bodies, or recordings that are too short.
    """
    datasets = recordings if isinstance(recordings, Sequence) else [recordings]
    fit = [fit] if isinstance(fit, str) else fit
    if not datasets or not all(isinstance(each, Dataset) for each in datasets):
        raise InputError("identify takes what open_dataset returns, or a list of those.")
    if not fit or not set(fit) <= _COLUMNS.keys():
        raise InputError(f"fit is {list(fit)}, but it must list some of {', '.join(_COLUMNS)}.")
    if len({each.frame_rate for each in datasets}) > 1:
        raise InputError("the datasets differ in their frame rate.")
    tracks = Tracks(datasets)
    largest = int(tracks.bodies.max())
    with solver_device(bodies=_batch_size(tracks) * largest, largest=largest):
        return _identify(tracks, fit)


def _identify(tracks: Tracks, fit: Sequence[str]) -> Identification:
    names, first, number = _distinct_bodies(tracks)
    _check_count(len(names), len(names))
    stride = natural_stride(tracks)
    packer = ColliderPacker(tracks, stride)
    stated = np.column_stack([tracks.friction, tracks.restitution, tracks.mass, packer.moments])[first]
    free = np.flatnonzero(~np.concatenate([each.is_kinematic for each in tracks.recordings])[first])
    is_forced = any(np.any(each.forces) or np.any(each.torques) for each in tracks.recordings)
    reference = int(free[0]) if "mass" in fit and len(free) > 1 and not is_forced else None
    parameters = _parameters(fit, stated, free, reference)
    _check_count(len(parameters), len(names))

    def table_at(x: Vector) -> Float[np.ndarray, "bodies 6"]:
        table = stated.copy()
        for (body, _, columns), value in zip(parameters, np.exp(x), strict=True):
            table[body, columns] = value
        return table

    batches = _batches(packer, stride, number)
    given = np.array([stated[body, columns[0]] for body, _, columns in parameters])
    bounds = np.log([_bounds(each.name, value) for each, value in zip(parameters, given, strict=True)]).T
    start = np.log(given.clip(*np.exp(bounds)))
    tolerance = max(_LEAST_TOLERANCE, math.expm1(_HALF_CHI_SQUARED / len(tracks.recordings)))
    whole, sample = (_problem(own, table_at, bounds) for own in (batches, batches[:4]))
    found = whole.solve(sample.scanned(start), tolerance=tolerance)

    estimates, table = [], table_at(found.best)
    for (body, name, _), was, (value, low, high) in zip(parameters, given, np.exp(found).T, strict=True):
        is_coefficient = name in ("friction", "restitution")
        determined = high - low <= max(0.5 * value, 0.04 * is_coefficient)
        old, new = (each[body, 2] if name.startswith("inertia") else 1 for each in (stated, table))
        value, low, high = (float(new * each) for each in (value, low, high))
        estimates.append(Estimate(names[body], name, value, low, high, bool(determined), float(old * was)))

    def errors(x: Vector) -> tuple[float, float]:
        lengths = np.linalg.norm(whole.residuals(x), axis=1)
        position, rotation = 2 * (whole.weight * lengths).reshape(-1, 2).sum(axis=0)
        return float(position), float(rotation)

    measure = None if reference is None else names[reference]
    return Identification(tuple(estimates), measure, errors(start), errors(found.best))


def _distinct_bodies(tracks: Tracks) -> tuple[list[str], Int[np.ndarray, " distinct"], Int[np.ndarray, " bodies"]]:
    """Their names, where each first occurs, and which each body of the tracks is."""
    keys = []
    for recording in tracks.recordings:
        seen: collections.Counter[tuple] = collections.Counter()
        for index, shape in enumerate(recording.shape):
            inertia = b"" if recording.inertia is None else recording.inertia[index].tobytes()
            key = shape, recording.size[index], *recording.properties[index], inertia, recording.is_kinematic[index]
            seen[key] += 1
            keys.append((*key, seen[key]))
    numbers = {key: index for index, key in enumerate(dict.fromkeys(keys))}
    number, shapes = np.array([numbers[key] for key in keys]), [str(key[0]) for key in numbers]
    total, counted, names = collections.Counter(shapes), collections.Counter[str](), []
    for shape in shapes:
        counted[shape] += 1
        names.append(f"{shape} {counted[shape]}" if total[shape] > 1 else shape)
    return names, np.unique(number, return_index=True)[1], number


def _check_count(parameters: int, bodies: int) -> None:
    if not 0 < parameters <= MAX_PARAMETERS:
        raise InputError(
            f"{bodies:,} distinct bodies give {parameters:,} or more values to fit, and identify takes 1 to "
            f"{MAX_PARAMETERS}. A body is the same in two recordings if its shape, size and stated properties are."
        )


def _parameters(
    fit: Sequence[str], stated: Float[np.ndarray, "bodies 6"], free: np.ndarray, reference: int | None
) -> list[_Parameter]:
    parameters = []
    for body, row in enumerate(stated):
        for name, columns in _COLUMNS.items():
            if name not in fit or (name == "mass" and body == reference) or (columns[0] >= 2 and body not in free):
                continue
            # Equal moments stay equal, since their axes are arbitrary.
            groups = np.split(columns, 1 + np.flatnonzero(np.diff(row[list(columns)]) > 0.01 * row[columns[-1]]))
            for group in groups:
                label = name if len(groups) == 1 else f"{name} {' and '.join(str(column - 2) for column in group)}"
                parameters.append(_Parameter(body, label, tuple(group)))
    return parameters


def _bounds(name: str, stated: float) -> tuple[float, float]:
    fixed = {"friction": (0.002, max(10, stated)), "restitution": (0.002, 1), "mass": (stated / 50, 50 * stated)}
    return fixed.get(name, (stated / 5, 5 * stated))


def _batch_size(tracks: Tracks) -> int:
    return max(8, _BATCH_BODIES // int(tracks.bodies.max()) // 8 * 8)


def _batches(packer: ColliderPacker, stride: int, number: np.ndarray) -> list[_Batch]:
    """Overlapping windows, each of which starts anew from the recording. A batch has some from all over."""
    tracks, largest, size = packer.tracks, int(packer.tracks.bodies.max()), _batch_size(packer.tracks)
    sampler = RolloutSampler(tracks, RolloutSettings(_STEPS, stride, 0), batch_size=size, seed=0, solver=True)
    whole = RolloutPacker(packer)
    (capacity,), batches = plan_capacities(sampler, whole, devices=1, most=1), []
    for group in sampler.covering(_STEPS // 4, most=max(size, _MOST_BODY_WINDOWS // largest)):
        count = -(-len(group.scene) // size)
        for windows in (Windows._make(field[first::count] for field in group) for first in range(count)):
            placement = Placement.of(whole.sizes_of(windows), windows.stride, capacity)
            bodies = placement.in_slots(number[windows.bodies[windows.present]]).astype(np.int32)
            batches.append((whole.pack(windows, capacity), bodies))
    return batches


def _problem(batches: Sequence[_Batch], table_at: Callable[[Vector], np.ndarray], bounds: np.ndarray) -> Problem:
    """Its residuals are a position's and a rotation's in turn."""
    weight = np.concatenate([(batch.weight * (batch.left[..., 0] > 0)).ravel() for batch, _ in batches])
    batches, counts = jax.device_put(batches), weight > 0
    compiled = jax.jit(_residuals, compiler_options=quick_options(solver=True))

    def residuals_at(x: Vector) -> Residuals:
        table = np.float32(table_at(x))
        found = map_on_cores(lambda batch: compiled(table, *batch), batches)
        return np.concatenate([np.asarray(each).reshape(-1, 2, 3) for each in found])[counts].reshape(-1, 3)

    return Problem(residuals_at, np.repeat(weight[counts], 2) / (2 * weight.sum()), *bounds)


def _residuals(table: Float[Array, "bodies 6"], batch: Rollouts, body: Int[Array, " O"]) -> Float[Array, "steps O 2 3"]:
    (world, states), own = batch.unpack(), table[body]
    shapes = world.shapes.replace(moments=own[:, 3:])
    world = world._replace(friction=own[:, 0], restitution=own[:, 1], mass=own[:, 2], shapes=shapes)
    errors, counts = residuals(Hybrid.blank(HybridConfig(width=1)), world, states, batch, Mode())
    return jnp.where(counts[..., None, None], errors, _LOST)
