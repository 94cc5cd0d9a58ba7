"""`reset` and `step`: the simulator as a pure function, for users' own loops."""

import contextlib
import warnings
from collections.abc import Mapping, Sequence

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from rigidformer_jax.backend import Precision, kernel_form, resolve
from rigidformer_jax.dynamics.advance import advance, context_of
from rigidformer_jax.errors import InputError, naming
from rigidformer_jax.networks.model import Flat, Model, fold
from rigidformer_jax.networks.network import Mode
from rigidformer_jax.scene.batch import Batch, as_batch
from rigidformer_jax.scene.environment import GRAVITY_TOLERANCE, Control
from rigidformer_jax.scene.scene import Scene
from rigidformer_jax.world.layout import on_host
from rigidformer_jax.world.packed import PackedWorld, pack
from rigidformer_jax.world.segments import filled
from rigidformer_jax.world.world import PROPERTIES, MadeFor, Packing, State, World, checked, is_traced


def reset(model: Model, scene: Scene | Sequence[Scene] | Batch) -> tuple[World, State]:
    """Puts a scene on the device, ready for `step`.

    Args:
        scene: one scene, or a list that has one gravity and one floor. The bodies of a list stand scene after scene in
            every array, and each touches only those of its own scene.

    Returns:
        The world, and the state at the scene's last frame. For a starting pose, that is frame 0 for `hybrid`, and the
        free-flight frame 1 for the learned networks.

    Raises:
        InputError: if the weights were not trained for the scene.
    """
    scenes, network = read_batch(model, scene).scenes, model.network
    check_starts(model, scenes, slice(-2, None))
    first = scenes[0]
    if any((other.gravity, other.floor) != (first.gravity, first.floor) for other in scenes):
        raise InputError("the scenes differ in their gravity or their floor, and a world has only one of each.")
    packed, start, (_, slot, sizes, _) = pack(scenes, network.shapes_type, slice(-2, None))
    origin = np.array([each.origin for each in scenes])[sizes.scene]
    time_step = np.array([each.time_step for each in scenes])[sizes.scene]
    body = filled(len(packed.mass), slot, np.arange(len(slot)))
    packing = Packing(packed, *map(on_host, (slot, body, origin.astype(np.float32))))
    strides = tuple(sorted({each.stride for each in scenes}))
    world = World(
        **{name: getattr(packed, name)[slot] for name in PROPERTIES},
        gravity=on_host(np.array(first.gravity, np.float32)),
        floor=first.floor,
        time_step=on_host(np.array(time_step if np.ptp(time_step) else first.time_step, np.float32)),
        packing=packing,
        made_for=MadeFor(network.kind, strides, first.frame_rate, network.limits),
    )
    world = jax.device_put(world)
    return world, _unpack(world.packing, start.at(0))


_unpack = jax.jit(Packing.unpack)


def read_batch(model: Model, batch: Mapping[str, ArrayLike] | Scene | Sequence[Scene] | Batch) -> Batch:
    """The scenes as the model takes them."""
    batch = as_batch(batch)
    scenes = []
    for index, scene in enumerate(batch.scenes):
        with naming(f"scene {index}" if len(batch.scenes) > 1 else ""):
            scenes.append(model.reading(scene))
    return batch._replace(scenes=scenes)


def check_starts(model: Model, scenes: Sequence[Scene], frames: slice) -> None:
    """Checks the two frames that a rollout starts from. One warning tells of all overlaps that the network accepts."""
    overlaps = []
    for index, scene in enumerate(scenes):
        # Checks look at a scene's end. One that needs no cut remembers its overlap for the next rollout.
        start = scene if frames.stop in (None, scene.num_frames) else scene.cut(frames)
        name = f"scene {index}" if len(scenes) > 1 else ""
        with naming(name):
            model.check(start)
        if start.overlap:
            overlaps.append(f"{name}: {start.overlap}" if name else start.overlap)
    if overlaps:
        others = f" {len(overlaps)} of the {len(scenes)} scenes start with an overlap." if len(overlaps) > 1 else ""
        warnings.warn(f"{overlaps[0]} The motion that follows is not physical.{others}", stacklevel=3)


def step(model: Model, world: World, state: State, control: Control | None = None) -> State:
    """Advances a world by `world.time_step` seconds.

    It is pure: `jax.jit`, `vmap`, `lax.scan`, `grad` and `jvp` work through it. A gradient keeps only the state of each
    step, and computes the rest again. Pass `model` to the outermost `jax.jit` as an argument, and let loops inside
    close over it: its weights are then brought into their fastest form once, and not in every step.

    Args:
        world: from `reset`, with a model of the same kind.
        control: forces in N and torques in N m, [bodies, 3] in the world frame, held for the whole step.

    Returns:
        The next state. It is NaN if a traced gravity, which cannot be refused, is not that of the weights. So is
        a scene that has passed a limit of `hybrid`'s solver under a transformation; `state.check()` gives the cause.

    Raises:
        InputError: if the weights were not trained for this world or with forces, or the solver passes a limit.
    """
    if not (isinstance(model, Model) and isinstance(world, World) and isinstance(state, State)):
        raise InputError("step takes a model, and then the world and the state that reset returns.")
    if world.made_for.kind != model.network.kind:
        raise InputError(
            f"the world was made for a {world.made_for.kind} network, but this is a {model.network.kind} one. "
            "Make it with this model."
        )
    model.check_view()
    for stride in world.made_for.strides:
        model.check_timing(stride, world.made_for.frame_rate)
    model.network.limits.check_control(control)
    world.check(state)
    given = (control or Control())._asdict().items()
    control = Control(
        *(
            x if x is None else checked(name, x, len(world.mass), world.made_for.limits, batched=False)
            for name, x in given
        )
    )
    network, precision = Flat.of(model.network), resolve(model.precision)
    if model.mode:
        return _recomputed(model.mode.fork(), None, (network, world, state, control))
    if model.network.limits.solver:
        # One program serves with forces and without.
        control = Control(*(jnp.zeros_like(state.velocities) if x is None else x for x in control))
        state = _solver_step(precision, None, (network, world, state, control))
        if not is_traced(state):
            state.check()
        return state
    prepared = _prepared(model, network, world)
    is_narrow = prepared and any(kernel.dtype == jnp.bfloat16 for kernel in prepared[0].leaves)
    return (_step_with_exact_derivatives if is_narrow else _step)(precision, prepared, (network, world, state, control))


Prepared = tuple[Flat, object]  # a folded network, and its context
Inputs = tuple[Flat, World, State, Control]


def _prepared(model: Model, network: Flat, world: World) -> Prepared | None:
    """What every step of a loop would compute alike. XLA does not move that out of loops, so this does.

    It is computed where its inputs were made, outside the loop. None means that the weights were made right here, so
    that folding them would serve this step alone.
    """
    precision, packed = resolve(model.precision), world.packing.world
    if (outside := _where_made(network)) is None:
        return None
    with outside:
        if is_traced(network):
            folded = _fold(network, precision, kernel_form(precision, bodies=packed.layout.scene.size))
        else:
            folded = model.folded(bodies=packed.layout.scene.size)
    with _where_made((folded, packed)) or contextlib.nullcontext():
        return folded, _context(folded, packed, precision)


def _where_made(tree: object) -> contextlib.AbstractContextManager | None:
    """Returns to the enclosing trace that all of these arrays belong to, if there is one."""
    traces = {leaf._trace for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.core.Tracer)}
    if not traces:
        return jax.core.eval_context()
    with jax.extend.core.take_current_trace() as current:
        return None if len(traces) > 1 or current in traces else jax.extend.core.set_current_trace(*traces)


_fold = jax.jit(fold, static_argnums=(1, 2))


@jax.jit(static_argnums=2)
def _context(network: Flat, world: PackedWorld, precision: Precision) -> object:
    return context_of(network.unflatten(), world, Mode(precision))


def _advance(mode: Mode | Precision, prepared: Prepared | None, inputs: Inputs) -> State:
    (flat, world, state, control), mode = inputs, mode if isinstance(mode, Mode) else Mode(mode)
    packed, network = world.packed(control), prepared[0].unflatten() if prepared else flat.unflatten().frozen()
    context = prepared[1] if prepared else context_of(network, packed, mode)
    solver = network.limits.solver
    following = advance(network, packed, context, world.packing.pack(state, solver=solver).at(None), mode).state
    known = solver or jnp.sum((world.gravity - np.array(world.made_for.limits.gravity)) ** 2) <= GRAVITY_TOLERANCE**2
    following = jax.tree.map(lambda values: jnp.where(known, values[0], jnp.nan), following)
    return jax.tree.map(lambda new, old: new.astype(old.dtype), world.packing.unpack(following), state)


def _unfolded_jvp(precision: Precision, primals: tuple[Prepared, Inputs], tangents: tuple) -> tuple[State, State]:
    """Derivatives through kernels that were folded into bfloat16 would have only its precision."""
    leaves, structure = jax.tree.flatten(primals[1])
    moving = dict(enumerate(jax.tree.leaves(tangents[1])))
    moving = {index: x for index, x in moving.items() if not isinstance(x, jax.custom_derivatives.SymbolicZero)}

    def of_moving(values: dict[int, jax.Array]) -> State:
        return _step(precision, None, jax.tree.unflatten(structure, [values.get(*pair) for pair in enumerate(leaves)]))

    return jax.jvp(of_moving, ({index: leaves[index] for index in moving},), (moving,))


# A gradient keeps only the state of each step, and computes the activations again. A solver does that by itself.
_recomputed = jax.checkpoint(_advance, prevent_cse=False, static_argnums=(0,))
_step, _solver_step = jax.jit(_recomputed, static_argnums=0), jax.jit(_advance, static_argnums=0)
_step_with_exact_derivatives = jax.custom_jvp(_step, nondiff_argnums=(0,))
_step_with_exact_derivatives.defjvp(_unfolded_jvp, symbolic_zeros=True)
