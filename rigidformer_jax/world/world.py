"""`World`, `State` and `Control`: what users pass to `step`."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from rigidformer_jax.errors import InputError, naming
from rigidformer_jax.geometry.quaternions import rotate
from rigidformer_jax.scene import checks
from rigidformer_jax.scene.checks import Properties, as_array, check_finite
from rigidformer_jax.scene.environment import FLOOR, GRAVITY, GRAVITY_TOLERANCE, Floor
from rigidformer_jax.world.packed import PackedState, PackedWorld

Values = ArrayLike | Sequence[float] | Sequence[Sequence[float]]
PROPERTIES = Properties._fields
_MOTION = ("positions", "quaternions", "velocities", "angular_velocities")
_OWN_SHAPES = {"quaternions": (4,), **dict.fromkeys(PROPERTIES, ())}  # for one body; the others are vectors


class Limits(NamedTuple):
    """The worlds that a network was trained for."""

    gravity: tuple[float, ...] = GRAVITY
    floor: Floor = FLOOR  # at any height
    speed: float = math.inf  # m/s
    friction: float = math.inf
    restitution: float = math.inf

    def check_gravity(self, gravity: Float[np.ndarray, "... 3"]) -> None:
        for own in np.reshape(gravity, (-1, 3)):
            if not np.linalg.norm(own - self.gravity) <= GRAVITY_TOLERANCE:
                raise InputError(
                    f"gravity is {np.round(own.tolist(), 4).tolist()} m/s², but the weights were trained for "
                    f"{list(self.gravity)}, and take no more than {GRAVITY_TOLERANCE} m/s² from that."
                )

    def check_floor(self, floor: Floor | None) -> None:
        if floor is None or floor._replace(height=self.floor.height) != self.floor:
            raise InputError(
                f"the floor is {floor}, but the weights were trained for one with a friction of "
                f"{self.floor.friction:g} and a restitution of {self.floor.restitution:g}."
            )

    def check_value(self, name: str, value: float) -> None:
        """For one body. The value of a vector is its length."""
        if name == "velocities" and value > self.speed:
            raise InputError(f"it moves at {value:.0f} m/s, far faster than anything that the weights were trained on.")
        if name in ("friction", "restitution") and value > getattr(self, name):
            raise InputError(f"its {name} is {value:g}, but the weights take at most {getattr(self, name):g}.")


def is_traced(tree: object) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def checked(name: str, value: Values, bodies: int, limits: Limits, *, batched: bool = True) -> Array:
    """An array with an entry for each body, checked as a scene's would be. Of a traced one, only the shape is known.

    Args:
        batched: allows leading axes, as for `jax.vmap`, and one number for a property of all bodies.
    """
    array, shape = jnp.asarray(value) if is_traced(value) else as_array(value, name), _OWN_SHAPES.get(name, (3,))
    if batched and not shape and not array.ndim:
        array = array * np.ones(bodies, np.float32)
    if array.shape[-1 - len(shape) if batched else 0 :] != (bodies, *shape):
        raise InputError(f"{name} has shape {list(array.shape)}, but {[bodies, *shape]} is needed.")
    if isinstance(array, np.ndarray) and array.size:
        if name == "quaternions":
            checks.unit_quaternions(array)
        sizes = (np.linalg.norm(array, axis=-1) if shape else array).ravel()
        for index in (sizes.argmin(), sizes.argmax()):  # A NaN wins both.
            with naming(f"body {index % bodies}"):
                if shape:
                    check_finite(sizes[index], name)
                else:
                    checks.check_property(name, sizes[index])
                limits.check_value(name, sizes[index])
    return jnp.asarray(array, None if jnp.issubdtype(array.dtype, jnp.floating) else jnp.float32)


def replaced(
    owner: str, names: Sequence[str], values: dict[str, Values], bodies: int, limits: Limits
) -> dict[str, Any]:
    if unknown := [name for name in values if name not in names]:
        raise InputError(f"a {owner} has no {unknown[0]} to vary, only {', '.join(names)}.")
    return {name: checked(name, value, bodies, limits) for name, value in values.items()}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class State:
    """Where the bodies are and how they move, in the user's order and the world frame. It is a pytree.

    Attributes:
        positions: [bodies, 3] in m, of each mesh's origin.
        quaternions: [bodies, 4], w first.
        velocities: [bodies, 3] in m/s, of each centre of mass: the mean over the step that led here.
        angular_velocities: [bodies, 3] in rad/s, likewise.
    """

    positions: Float[Array, "bodies 3"]
    quaternions: Float[Array, "bodies 4"]
    velocities: Float[Array, "bodies 3"]
    angular_velocities: Float[Array, "bodies 3"]
    # What rounding took from `positions`. With it, a scene far from the origin moves as it would near it.
    _remainder: Float[Array, "bodies 3"] = dataclasses.field(repr=False)

    def __getitem__(self, index: int | slice) -> Self:
        """Indexes a leading axis, such as the frames of a window or the steps of a scan."""
        if self.positions.ndim < 3:
            raise InputError("this is one state, with no leading axis. Index one of its arrays to get a body.")
        return jax.tree.map(lambda values: values[index], self)

    def __iter__(self) -> Iterator[Self]:
        return (self[index] for index in range(len(self.positions)))

    def replace(self, **values: Values) -> Self:
        """The state with other values for some of its four arrays.

        Raises:
            InputError: for a wrong shape or, unless JAX is tracing it, a value that a scene would refuse.
        """
        arrays = replaced("state", _MOTION, values, self.positions.shape[-2], Limits())
        if "positions" in arrays:
            arrays["_remainder"] = jnp.zeros_like(arrays["positions"])
        return dataclasses.replace(self, **arrays)


class Control(NamedTuple):
    """What acts on the bodies for the whole of a step, in the world frame.

    Attributes:
        forces: [bodies, 3] in N, at each centre of mass.
        torques: [bodies, 3] in N m.
    """

    forces: Float[ArrayLike, "bodies 3"] | None = None
    torques: Float[ArrayLike, "bodies 3"] | None = None


class MadeFor(NamedTuple):
    """What a step checks the weights against."""

    kind: str
    strides: tuple[int, ...]
    frame_rate: float
    limits: Limits


class Packing(NamedTuple):
    """Leads from the user's order and coordinates to those of a step, and back."""

    world: PackedWorld
    slot: Int[Array, " bodies"]
    body: Int[Array, " O"]  # any, for a spare slot
    origin: Float[Array, "bodies 3"]

    @property
    def centre(self) -> Float[Array, "bodies 3"]:
        return self.world.centres_of_mass[self.slot]

    def _centres(self, positions: Float[Array, "bodies 3"], quaternions: Float[Array, "bodies 4"]) -> Array:
        return (positions - self.origin) + rotate(self.centre, quaternions)

    def pack(self, state: State) -> PackedState:
        centres = self._centres(state.positions, state.quaternions) + jax.lax.stop_gradient(state._remainder)
        own = PackedState(centres, state.quaternions, state.velocities, state.angular_velocities)
        return jax.tree.map(lambda values: values[..., self.body, :], own)

    def unpack(self, packed: PackedState) -> State:
        own = jax.tree.map(lambda values: values[..., self.slot, :], packed)
        # Without the barrier, the compiler could cancel a constant origin, and so hide the rounding.
        positions = jax.lax.optimization_barrier(self.origin + (own.centres - rotate(self.centre, own.quaternions)))
        remainder = jax.lax.stop_gradient(own.centres - self._centres(positions, own.quaternions))
        return State(positions, own.quaternions, own.velocities, own.angular_velocities, remainder)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class World:
    """What no step changes. It is a pytree, and belongs to the kind of network that `reset` was given.

    Attributes:
        mass: [bodies] in kg.
        friction: [bodies].
        restitution: [bodies].
        gravity: [3] in m/s². The learned networks treat it as a constant.
        floor: its height, friction and restitution.
        time_step: the seconds of a step. It is one number, or [bodies] if the world's scenes differ in it.
    """

    mass: Float[Array, " bodies"]
    friction: Float[Array, " bodies"]
    restitution: Float[Array, " bodies"]
    gravity: Float[Array, "3"]
    floor: Floor | None
    time_step: Float[Array, "*bodies"]
    packing: Packing = dataclasses.field(repr=False)
    made_for: MadeFor = dataclasses.field(repr=False, metadata={"static": True})

    @classmethod
    def of_windows(cls, packed: PackedWorld, states: PackedState, made_for: MadeFor) -> tuple["World", State]:
        """With an entry for every slot, so that shapes are static: the real bodies, and then repeats of them."""
        real = packed.layout.real
        slot = jnp.argsort(~real, stable=True)[jnp.arange(len(real)) % jnp.maximum(real.sum(), 1)]
        packing = Packing(packed, slot, jnp.maximum(jnp.cumsum(real) - 1, 0), jnp.zeros((len(real), 3), jnp.float32))
        properties = {name: getattr(packed, name)[slot] for name in PROPERTIES}
        gravity, time_step = jnp.array(packed.gravity, jnp.float32), packed.time_step[slot, 0]
        world = cls(**properties, gravity=gravity, floor=FLOOR, time_step=time_step, packing=packing, made_for=made_for)
        return world, packing.unpack(states)

    def replace(self, **values: Values) -> Self:
        """The world with another `mass`, `friction`, `restitution` or `gravity`. One number serves all bodies.

        Raises:
            InputError: for a wrong shape or, unless JAX is tracing it, a value that `reset` would refuse.
        """
        gravity, limits = values.pop("gravity", None), self.made_for.limits
        arrays = replaced("world", (*PROPERTIES, "gravity"), values, self.packing.slot.shape[-1], limits)
        if gravity is not None and is_traced(gravity):
            arrays["gravity"] = checks.gravity_vector(jnp.asarray(gravity))
        elif gravity is not None:
            limits.check_gravity(vector := checks.gravity_vector(as_array(gravity, "gravity")))
            arrays["gravity"] = jnp.asarray(vector)
        return dataclasses.replace(self, **arrays)

    def check(self, state: State) -> None:
        """Repeats the checks of `replace`, since a pytree can change in other ways too."""
        for owner, names in ((self, PROPERTIES), (state, _MOTION)):
            for name in names:
                checked(name, getattr(owner, name), len(self.packing.slot), self.made_for.limits, batched=False)
        if not is_traced(self.gravity):
            self.made_for.limits.check_gravity(np.asarray(self.gravity))

    @property
    def real(self) -> Bool[Array, " bodies"]:
        """False for the repeats that fill a batch of windows up to a fixed length."""
        return self.packing.body[self.packing.slot] == jnp.arange(len(self.packing.slot))

    def packed(self) -> PackedWorld:
        return self.packing.world._replace(**{name: getattr(self, name)[self.packing.body] for name in PROPERTIES})
