"""The paper's network, as the author released it: features, encoder, decoder, predictor and the rigid fit."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from rigidformer_jax.geometry.arrays import matmul_f32
from rigidformer_jax.geometry.kabsch import kabsch
from rigidformer_jax.networks.network import Constant, Mode, Network, Prediction
from rigidformer_jax.networks.rigidformer.attention import Rope
from rigidformer_jax.networks.rigidformer.config import NetworkConfig
from rigidformer_jax.networks.rigidformer.decoder import Decoder
from rigidformer_jax.networks.rigidformer.encoder import Encoder, EncoderContext
from rigidformer_jax.networks.rigidformer.points import PointInputs, Points, point_inputs
from rigidformer_jax.networks.rigidformer.predictor import Predictor, PredictorContext
from rigidformer_jax.world.layout import Layout
from rigidformer_jax.world.packed import PackedState, PackedWorld


class Context(NamedTuple):
    encoder: EncoderContext
    decoder: list[Array]
    predictor: PredictorContext
    wavenumbers: Float[Array, "3 d"]


class RigidFormer(Network[Points, Context]):
    """The paper's network. A subclass may override `features` and `anchor_inputs`, and add layers of its own.

    Args:
        config: its sizes. A subclass with further settings names its own dataclass as `config_type`.
        rngs: draws the starting weights, from the stream `params`.
    """

    kind = "released"
    config_type = NetworkConfig
    shapes_type = Points
    tuned = True

    def __init__(self, config: NetworkConfig, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs=rngs)
        vector, summary = (jax.ShapeDtypeStruct((1, 1, 4, width), jnp.float32) for width in (3, config.anchor_width))
        features = jax.eval_shape(self.features, PointInputs._make([vector] * len(PointInputs._fields)))
        self.encoder = Encoder(config, features.shape[-1], rngs)
        self.decoder = Decoder(config, rngs)
        self.predictor = Predictor(config, jax.eval_shape(self.anchor_inputs, features, summary).shape[-1], rngs)
        # In rad/m. The author's averaging lets these drift, so checkpoints carry their own.
        self.frequencies = Constant(np.logspace(0, 1, config.rope_frequencies, dtype=np.float32))

    def features(self, points: PointInputs) -> Float[Array, "... F"]:
        """The encoder's input for each point. It may have any width."""
        return jnp.concatenate([points.to_obstacle, points.last_step, points.since_start, points.properties], axis=-1)

    def anchor_inputs(self, features: Float[Array, "... 4 F"], summaries: Float[Array, "... 4 A"]) -> Array:
        """The predictor's input for each anchor: its features, and its summary from Anchor-Vertex Pooling."""
        return jnp.concatenate([features.astype(summaries.dtype), summaries], axis=-1)

    def merge_layers(self) -> None:
        self.encoder.merge_layers()

    def context(self, layout: Layout, shapes: Points, mode: Mode) -> Context:
        return Context(
            self.encoder.context(layout, shapes, mode),
            self.decoder.context(layout, mode),
            self.predictor.context(layout, shapes, mode),
            Rope.wavenumbers(self.frequencies.get_value(), self.config.head_width),
        )

    def __call__(self, world: PackedWorld[Points], context: Context, state: PackedState, mode: Mode) -> Prediction:
        layout, tiles = world.layout, world.shapes.tiles

        def grouped(x: Float[Array, "T O ... width"]) -> Float[Array, "T G rows width"]:
            return x.reshape(len(x), len(layout.scene), -1, x.shape[-1])

        with jax.named_scope("features"):
            points = point_inputs(world, state)
            features = mode.record("features", self.features(points))
        with jax.named_scope("encoder"):
            tokens, summaries = self.encoder(features, context.encoder, tiles, mode)
        with jax.named_scope("decoder"):
            anchors = tiles.at_anchors(points.positions)
            centres = grouped(anchors.mean(axis=2))
            depths = self.decoder(grouped(tokens), centres, context.wavenumbers, context.decoder, layout, mode)
        with jax.named_scope("predictor"):
            anchor_rope, body_rope = (Rope.at(x, context.wavenumbers) for x in (grouped(anchors), centres))
            inputs = grouped(self.anchor_inputs(tiles.at_anchors(features), summaries))
            acceleration = self.predictor(inputs, depths, anchor_rope, body_rope, context.predictor, layout, mode)
        return integrate(world, state, mode.record("accel", acceleration.reshape(anchors.shape)))


@jax.named_scope("integrate")
def integrate(world: PackedWorld, state: PackedState, acceleration: Float[Array, "T O 4 3"]) -> Prediction:
    """Moves each anchor on its own by Verlet's rule, and then finds the rigid motion that comes closest."""
    arms = matmul_f32(world.shapes.anchors(), state.pose.matrix.mT)
    motion = kabsch(arms, arms + (world.anchor_steps(state) + world.stride**2 * acceleration))
    return Prediction(world.moved(state, *motion), acceleration)
