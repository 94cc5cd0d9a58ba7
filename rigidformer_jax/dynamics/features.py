"""What the paper's network computes inside one step."""

import functools

import jax
import numpy as np
from jaxtyping import Array

from rigidformer_jax.backend import Precision, resolve
from rigidformer_jax.dynamics.advance import advance, context_of
from rigidformer_jax.dynamics.step import check_starts
from rigidformer_jax.errors import InputError
from rigidformer_jax.networks.model import Model
from rigidformer_jax.networks.network import Mode
from rigidformer_jax.networks.rigidformer.config import REGISTERS
from rigidformer_jax.networks.rigidformer.network import RigidFormer
from rigidformer_jax.networks.rigidformer.points import Points
from rigidformer_jax.scene.checks import ANCHORS
from rigidformer_jax.scene.scene import Scene
from rigidformer_jax.world.packed import PackedState, PackedWorld, pack


def features(model: Model, scene: Scene) -> dict[str, np.ndarray]:
    """Looks inside the step that follows a scene's last frame. Nothing is padded, and bodies are in the scene's order.

    Returns:
        tokens: [bodies, token_width], after the decoder.
        encoder_tokens: [bodies, token_width], before it.
        anchors: [bodies, 4, anchor_width], each anchor's summary from Anchor-Vertex Pooling.
        anchor_points: [bodies, 4], which of its body's points each anchor is.
        attention: [depth, heads, bodies, bodies], the decoder's weights from each body (row) to each body.
        register_attention: [depth, heads, bodies, 16], those to the register tokens. With them, a row adds up to 1.

    Raises:
        InputError: if the network is not the paper's, or was not trained for the scene.
    """
    if not isinstance(model.network, RigidFormer):
        raise InputError(f"a {model.network.kind} network has no tokens or attention. Load the paper's, such as small.")
    if not isinstance(scene, Scene):
        raise InputError(f"features takes one Scene, not a {type(scene).__name__}.")
    check_starts(model, [scene], slice(-2, None))
    world, state, (_, slot, _, _) = pack([scene], Points, slice(-2, None))
    stages, layers = jax.device_get(_inside(model.network, world, state, resolve(model.precision)))
    # A layer's rows end with the body slots, and its columns begin with the registers.
    attention = np.stack([weights[0, 0, :, -len(world.mass) :][:, slot] for weights in layers])
    found = {
        "tokens": stages["decoder_final"][0, 0, slot],
        "encoder_tokens": stages["tokens"][0, slot],
        "anchors": stages["avp"][0, slot],
        "attention": attention[..., REGISTERS + slot],
        "register_attention": attention[..., :REGISTERS],
    }
    anchor_points = np.array([body.order[:ANCHORS] for body in scene.bodies])
    return {name: values.astype(np.float32) for name, values in found.items()} | {"anchor_points": anchor_points}


@functools.partial(jax.jit, static_argnums=3)
def _inside(
    network: RigidFormer, world: PackedWorld[Points], state: PackedState, precision: Precision
) -> tuple[dict[str, Array], list[Array]]:
    stages: dict[str, Array] = {}
    attention: list[Array] = []
    mode = Mode(precision, stages=stages, attention=attention)
    advance(network, world, context_of(network, world, mode), state, mode)
    return {name: stages[name] for name in ("decoder_final", "tokens", "avp")}, attention[: network.config.depth]
