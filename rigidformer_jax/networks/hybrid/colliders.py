"""Bodies as the contact solver reads them, in arrays of static shape."""

import functools
import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from rigidformer_jax.backend import contact_batches, keep_lapack_to_one_thread
from rigidformer_jax.geometry.decomposition import MOST_CORNERS
from rigidformer_jax.geometry.polytope import Polytope, polytope_of
from rigidformer_jax.geometry.primitives import BOX_CORNERS, Primitive, Swept
from rigidformer_jax.geometry.quaternions import IDENTITY
from rigidformer_jax.geometry.solid import principal_axes
from rigidformer_jax.physics.convex import Hulls, Parts
from rigidformer_jax.physics.islands import BatchShape
from rigidformer_jax.physics.system import Budget
from rigidformer_jax.scene.body import Body
from rigidformer_jax.scene.checks import ANCHORS
from rigidformer_jax.scene.scene import Scene
from rigidformer_jax.world.capacity import round_up
from rigidformer_jax.world.layout import Placement, on_host
from rigidformer_jax.world.packed import Shapes
from rigidformer_jax.world.segments import filled, starts

MAX_ISLAND = 256  # bodies
_PAIRS_PER_PART = 8  # and twice that for the first parts, which may be one dense pile
_MANIFOLDS_PER_BODY = 12  # in an island. A block of cubes, which touch at their corners too, has about 10.
_MOST_MANIFOLDS = 4096
_FACE_CORNERS = 16
_CUBE = polytope_of(BOX_CORNERS, _FACE_CORNERS)


class Colliders(Shapes):
    scene: Int[Array, " O"]
    free: Bool[Array, " O"]
    moments: Float[Array, "O 3"]
    axes: Float[Array, "O 4"]
    size: Float[Array, " O"]
    reach: Float[Array, " O"]
    anchor_points: Float[Array, "O 4 3"]
    parts: Parts
    hulls: Hulls
    budget: Budget = struct.field(pytree_node=False)

    paired = False

    @classmethod
    def of(cls, scenes: Sequence[Scene], placement: Placement) -> Self:
        bodies, slot, slots = [body for scene in scenes for body in scene.bodies], placement.slot, placement.num_slots
        centres = np.array([body.solid.centre for body in bodies])
        moments, axes = principal_axes(np.array([body.solid.spread for body in bodies]))
        forms = [_FORMS.get(body) or _FORMS.setdefault(body, _form(body)) for body in bodies]

        counts = np.array([len(form.parts) for form in forms])
        room = _room(slots, counts, int(counts.sum()))
        first, sizes = starts(placement.sizes.bodies), placement.sizes
        pieces = [part for form in forms for part in form.parts]
        parts, hulls = tables(pieces, np.repeat(slot, counts), centres.repeat(counts, axis=0), room)
        return cls(
            scene=on_host(filled(slots, slot, slot[first][sizes.scene], -1)),
            free=placement.in_slots(np.array([not body.kinematic for body in bodies])) > 0,
            moments=placement.in_slots(moments, 1),
            axes=placement.in_slots(axes, IDENTITY),
            size=placement.in_slots(np.array([form.size for form in forms]), 1),
            reach=placement.in_slots(np.array([form.reach for form in forms])),
            anchor_points=placement.in_slots(np.array([form.anchors for form in forms])),
            parts=parts,
            hulls=hulls,
            budget=budget_for(placement.layout.stride.size, sizes.bodies, counts, room),
        )

    def anchors(self) -> Float[Array, "O 4 3"]:
        return self.anchor_points

    def split(self, count: int, *, scenes: int) -> list[Self]:
        """Equal runs of slots, which hold up to `scenes` whole scenes each. All have the same static sizes."""
        scene, body, slots = np.asarray(self.scene), np.asarray(self.parts.body), len(self.scene) // count
        counts, lengths = (np.unique(each[each >= 0], return_counts=True)[1] for each in (body, scene))
        shard_of_part = body // slots
        room = _room(slots, counts, int(np.bincount(shard_of_part[body >= 0]).max()))
        budget, shards = budget_for(scenes, lengths, counts, room), []
        for first in range(0, len(scene), slots):
            own, part = np.arange(first, first + slots), np.flatnonzero(shard_of_part == first // slots)
            shard = self.taken(own, part, body[part] - first, room)
            shards.append(shard.replace(scene=on_host(np.maximum(scene[own] - first, -1)), budget=budget))
        return shards

    def taken(
        self, slots: Int[np.ndarray, " O"], parts: Int[np.ndarray, " n"], owners: Int[np.ndarray, " n"], room: int
    ) -> Self:
        """These bodies and parts, with `room` for parts. The caller sets `scene` and `budget`."""
        places = np.arange(len(parts))
        source = filled(room, places, parts)
        own = Parts._make(values[source] for values in self.parts)
        by_body = ("free", "moments", "axes", "size", "reach", "anchor_points")
        bodies = {name: getattr(self, name)[slots] for name in by_body}
        return self.replace(**bodies, parts=own._replace(body=on_host(filled(room, places, owners, -1))))


def _room(slots: int, counts: Int[np.ndarray, " bodies"], parts: int) -> int:
    return slots if counts.max() == 1 else round_up(max(32, slots, parts), 2)


class Part(NamedTuple):
    hull: tuple[bytes, float, float]  # a `Swept` within the unit ball, as a key that equal shapes share
    scale: float
    centre: Float[np.ndarray, "3"]  # in the body's frame
    half_extents: Float[np.ndarray, "3"]

    @classmethod
    def of(cls, swept: Swept) -> Self:
        low, high = swept.corners.min(axis=0), swept.corners.max(axis=0)
        corners = swept.corners - (centre := (low + high) / 2)
        scale = np.sqrt(np.square(corners).sum(axis=1).max()) + swept.disc + swept.ball
        key = ((corners / scale).round(7) + 0.0).tobytes(), round(swept.disc / scale, 7), round(swept.ball / scale, 7)
        return cls(key, scale, centre, (high - low) / 2 + swept.disc * np.array([1, 1, 0]))


class _Form(NamedTuple):
    parts: list[Part]
    size: float
    reach: float
    anchors: Float[np.ndarray, "4 3"]


# Scenes are often rolled out again, as with other controls, and on a GPU this would then take longer than the steps.
_FORMS: weakref.WeakKeyDictionary[Body, _Form] = weakref.WeakKeyDictionary()


def _form(body: Body) -> _Form:
    solid = body.solid
    if isinstance(body.form, Primitive):
        parts, sides = _primitive_parts(body.form)
    else:
        parts, sides = [Part.of(Swept(corners)) for corners in solid.parts], solid.sides
    is_ball = len(parts) == 1 and not parts[0].half_extents.any() and not solid.centre.any()
    # A thin body needs finer substeps than its length would give it.
    size = max(float(np.prod(sides) ** (1 / 3)), sides.max() / 4)
    reach = 0.0 if is_ball and not np.ptp(np.linalg.eigvalsh(solid.spread)) else solid.radius
    return _Form(parts, size, reach, body.shape[body.order[:ANCHORS]] - solid.centre)


@functools.lru_cache(maxsize=1024)
def _primitive_parts(primitive: Primitive) -> tuple[list[Part], Float[np.ndarray, "3"]]:
    return [Part.of(primitive.swept)], primitive.bounds


def tables(
    parts: Sequence[Part], owners: Int[np.ndarray, " parts"], centres: Float[np.ndarray, "parts 3"], room: int
) -> tuple[Parts, Hulls]:
    """With `room` for parts. `centres` are their bodies' centres of mass."""
    numbers = {key: number for number, key in enumerate(dict.fromkeys(part.hull for part in parts))}
    shapes = [_polytope(*key) for key in numbers]
    # Few sizes occur, so that scenes of different shapes share a compiled program.
    count = max(8, _power_of_two(len(shapes)))
    corners = next(most for most in (8, 64, MOST_CORNERS) if most >= max(len(shape.corners) for shape in shapes))

    def repeated(values: Any, length: int) -> np.ndarray:
        return np.asarray(values)[np.minimum(np.arange(length), len(values) - 1)]

    def stacked(name: str, length: int, dtype: type = np.float32) -> Array:
        return on_host(repeated([repeated(getattr(shape, name), length) for shape in shapes], count).astype(dtype))

    faces, (disc, ball) = 2 * corners - 4, on_host(repeated([key[1:] for key in numbers], count).astype(np.float32)).T
    polygons = stacked("faces", faces, np.int32)[..., :corners]
    hulls = Hulls(
        stacked("corners", corners), stacked("normals", faces), stacked("offsets", faces), polygons, disc, ball
    )

    keys, scales, middles, half_extents = zip(*parts, strict=True)
    real = np.arange(len(parts))
    indices = filled(room, real, owners, -1), filled(room, real, np.array([numbers[key] for key in keys]))
    lengths = (repeated(values, room).astype(np.float32) for values in (scales, middles - centres, half_extents))
    return Parts._make(map(on_host, (*indices, *lengths))), hulls


@functools.lru_cache(maxsize=4096)
def _polytope(content: bytes, disc: float, ball: float) -> Polytope:
    corners = np.frombuffer(content).reshape(-1, 3)
    if disc or ball:  # Its two ends count as faces.
        return Polytope(
            corners, np.outer((-1, 1), (0, 0, 1.0)), corners[[-1, -1], 2], np.zeros((2, _FACE_CORNERS), int)
        )
    if len(corners) == 8 and np.array_equal(corners, BOX_CORNERS * (sides := 2 * corners[-1])):
        return _CUBE._replace(corners=_CUBE.corners * sides, offsets=abs(_CUBE.normals) @ sides / 2)
    return polytope_of(corners, _FACE_CORNERS)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def budget_for(
    scenes: int, lengths: Int[np.ndarray, " n"], counts: Int[np.ndarray, " bodies"], parts: int, *, width: int = 0
) -> Budget:
    """For `scenes` like those that have `lengths` bodies with `counts` parts, and with room for `parts` in all.

    Args:
        width: the least number of contact manifolds to solve at once.
    """
    largest, extra_parts = int(lengths.max()), int(np.add.reduceat(counts - 1, starts(lengths)).max())
    bodies = 1 if largest == 1 and scenes > 1 else max(4, _power_of_two(largest))
    extra = extra_parts and max(16, _power_of_two(extra_parts))
    all_pairs = scenes * math.comb(bodies + extra, 2) if bodies > 1 else 0
    pairs = min(all_pairs, _PAIRS_PER_PART * (parts + min(parts, 2 * MAX_ISLAND)))

    chunk, width = (max(width, each) for each in contact_batches())
    # Each shape of batch takes some seconds to compile.
    top = min(bodies, MAX_ISLAND)
    sizes = [size for size in (1, 4, 16, 64) if size <= top // 4 and (scenes > 1 or top > 4)] + [top]
    batches = [(size, min(size * (size + 1) // 2, _MANIFOLDS_PER_BODY * size)) for size in sizes]
    if top > 32:
        keep_lapack_to_one_thread()
    if extra:
        batches.append((top, min(batches[-1][1] + 4 * extra, _MOST_MANIFOLDS)))
    shapes = []
    for size, load in batches:
        manifolds = max(load, min(width, scenes * bodies * load // size))
        # Small islands seldom have half of the contacts that they could.
        typical = max(1, (2 if size <= 4 and scenes > 1 else 4) * load // 5)
        shapes.append(BatchShape(size, max(1, manifolds // typical), manifolds))
    return Budget(pairs, chunk, tuple(shapes))
