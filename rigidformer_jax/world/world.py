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
from rigidformer_jax.physics.flight import compensated_sum
from rigidformer_jax.physics.system import check_excess
from rigidformer_jax.scene import checks
from rigidformer_jax.scene.checks import Properties, as_array, check_finite
from rigidformer_jax.scene.environment import FLOOR, GRAVITY, GRAVITY_TOLERANCE, Control, Floor
from rigidformer_jax.scene.scene import Scene
from rigidformer_jax.world.packed import PackedState, PackedWorld

Values = ArrayLike | Sequence[float] | Sequence[Sequence[float]]
PROPERTIES = Properties._fields
_MOTION = ("positions", "quaternions", "velocities", "angular_velocities")
_USE_HYBRID = "The weights named hybrid take them."
_OWN_SHAPES = {"quaternions": (4,), **dict.fromkeys(PROPERTIES, ())}  # for one body; the others are vectors


class Limits(NamedTuple):
    """The worlds that a network was trained for."""

    gravity: tuple[float, ...] = GRAVITY
    floor: Floor = FLOOR  # at any height
    speed: float = math.inf  # m/s
    friction: float = math.inf
    restitution: float = math.inf
    # A solver takes any gravity, floor and time step, exact bodies and forces.
    solver: bool = False

    def check_scene(self, scene: Scene) -> None:
        if self.solver:
            return
        self.check_gravity(np.array(scene.gravity))
        self.check_floor(scene.floor)
        for index, body in enumerate(scene.bodies):
            if body.kinematic or body.centre_of_mass is not None or body.inertia is not None:
                what = "kinematic bodies" if body.kinematic else "a given inertia or centre of mass"
                raise InputError(f"body {index}: the weights were not trained with {what}. {_USE_HYBRID}")

    def check_control(self, control: Control | None) -> None:
        if control is not None and not isinstance(control, Control):
            raise InputError(f"expected a Control, not a {type(control).__name__}.")
        given = [name for name, values in (control or Control())._asdict().items() if values is not None]
        if given and not self.solver:
            raise InputError(f"the weights were not trained with {' or '.join(given)}. {_USE_HYBRID}")

    def check_gravity(self, gravity: Float[np.ndarray, "... 3"]) -> None:
        check_finite(gravity, "gravity")
        for own in () if self.solver else np.reshape(gravity, (-1, 3)):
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
        velocities: [bodies, 3] in m/s, of each centre of mass. They are those of the instant for `hybrid`, and the
            mean over the step that led here for the learned networks.
        angular_velocities: [bodies, 3] in rad/s, likewise.
        flags: [bodies], not 0 if the body's scene has passed a limit of `hybrid`'s solver. Its values are then NaN,
            and `check` gives the cause.
    """

    positions: Float[Array, "bodies 3"]
    quaternions: Float[Array, "bodies 4"]
    velocities: Float[Array, "bodies 3"]
    angular_velocities: Float[Array, "bodies 3"]
    flags: Float[Array, " bodies"]
    # What rounding took from `positions` and `velocities`. With it, a far or fast body moves as any other would.
    _remainder: Float[Array, "bodies 6"] = dataclasses.field(repr=False)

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
        if "positions" in arrays or "velocities" in arrays:
            kept = np.repeat([name not in arrays for name in ("positions", "velocities")], 3)
            leading = jnp.zeros_like(arrays.get("positions", self.positions)[..., :1])
            arrays["_remainder"] = jnp.where(kept, self._remainder, leading)
        return dataclasses.replace(self, **arrays)

    def check(self) -> None:
        """Raises an `InputError` that names the cause, if any of `flags` is set. `step` does so outside `jax.jit`."""
        check_excess(np.asarray(self.flags))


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

    def pack(self, state: State, *, solver: bool = False) -> PackedState:
        centres, remainder = self._centres(state.positions, state.quaternions), jax.lax.stop_gradient(state._remainder)
        centres, rest = compensated_sum(centres, jnp.zeros_like(centres), remainder[..., :3])
        own = PackedState(centres, state.quaternions, state.velocities, state.angular_velocities)
        if solver:
            own = own._replace(
                remainder=remainder.at[..., :3].set(jax.lax.stop_gradient(rest)), excess=state.flags[..., None]
            )
        return jax.tree.map(lambda values: values[..., self.body, :], own)

    def unpack(self, packed: PackedState) -> State:
        own = jax.tree.map(lambda values: values[..., self.slot, :], packed)
        # Without the barrier, the compiler could cancel a constant origin, and so hide the rounding.
        positions = jax.lax.optimization_barrier(self.origin + (own.centres - rotate(self.centre, own.quaternions)))
        rounding = own.centres - self._centres(positions, own.quaternions)
        remainder = jnp.concatenate([rounding, jnp.zeros_like(rounding)], axis=-1)
        remainder = jax.lax.stop_gradient(remainder if own.remainder is None else remainder + own.remainder)
        flags = jnp.zeros_like(positions[..., 0]) if own.excess is None else own.excess[..., 0]
        return State(positions, own.quaternions, own.velocities, own.angular_velocities, flags, remainder)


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

    def packed(self, control: Control | None = None) -> PackedWorld:
        body, packed = self.packing.body, self.packing.world
        packed = packed._replace(**{name: getattr(self, name)[body] for name in PROPERTIES})
        if not self.made_for.limits.solver:
            return packed
        floor = self.floor._replace(height=0.0) if self.floor else packed.floor
        control = jax.tree.map(lambda values: values[body], control or Control())
        return packed._replace(gravity=self.gravity, floor=floor, control=control)  # type: ignore[arg-type]
