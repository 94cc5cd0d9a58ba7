"""The paper's network, as the author released it: features, encoder, decoder and predictor."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float

from rigidformer_jax.networks.layers import Rng
from rigidformer_jax.networks.mode import Mode
from rigidformer_jax.networks.network import Constant, Network
from rigidformer_jax.networks.precision import FEW_BODIES, Precision
from rigidformer_jax.networks.rigidformer.attention import Rope
from rigidformer_jax.networks.rigidformer.config import NetworkConfig
from rigidformer_jax.networks.rigidformer.decoder import Decoder
from rigidformer_jax.networks.rigidformer.encoder import Encoder, EncoderContext
from rigidformer_jax.networks.rigidformer.features import point_features
from rigidformer_jax.networks.rigidformer.predictor import Predictor, PredictorContext
from rigidformer_jax.world.packed import Bodies


class Context(NamedTuple):
    encoder: EncoderContext
    decoder: list[Array]
    predictor: PredictorContext
    rope_rates: Float[Array, "3 d"]


class RigidFormer(Network):
    kind = "released"
    config_type = NetworkConfig
    searches_points = True

    def __init__(self, config: NetworkConfig, rng: Rng = None) -> None:
        super().__init__(config)
        self.encoder = Encoder(config, rng)
        self.decoder = Decoder(config, rng)
        self.predictor = Predictor(config, rng)
        # In rad/m. The author's averaging lets these drift, so checkpoints carry their own.
        self.frequencies = Constant(np.logspace(0, 1, config.rope_frequencies, dtype=np.float32))

    def gpu_options(self, precision: Precision, *, bodies: int) -> dict[str, bool | str]:
        if bodies > FEW_BODIES:
            return {"xla_gpu_enable_triton_gemm": precision == "high"}
        # These kernels are too small to fill the card, so those that do not depend on each other run side by side.
        return {
            "xla_gpu_enable_triton_gemm": precision != "highest",
            "xla_gpu_command_buffer_scheduling_mode": "CONCURRENT",
        }

    def merge_layers(self) -> None:
        self.encoder.merge_layers()

    def context(self, bodies: Bodies, mode: Mode) -> Context:
        return Context(
            self.encoder.context(bodies, mode),
            self.decoder.context(bodies.layout, mode),
            self.predictor.context(bodies, mode),
            Rope.rates(self.frequencies.get_value(), self.config.head_width),
        )

    def __call__(
        self,
        bodies: Bodies,
        context: Context,
        previous: Float[Array, "T K P 3"],
        current: Float[Array, "T K P 3"],
        mode: Mode,
    ) -> Float[Array, "T O 4 3"]:
        layout = bodies.layout

        def grouped(x: Float[Array, "T O ... width"]) -> Float[Array, "T G rows width"]:
            return x.reshape(len(x), len(layout.scene), -1, x.shape[-1])

        features = mode.record("features", point_features(bodies, previous, current))
        tokens, summaries = self.encoder(features, context.encoder, layout, mode)
        anchors = layout.at_anchors(current)
        centres = grouped(anchors.mean(axis=2))
        depths = self.decoder(grouped(tokens), centres, context.rope_rates, context.decoder, layout, mode)
        anchor_rope, body_rope = (Rope.at(x, context.rope_rates) for x in (grouped(anchors), centres))
        inputs = [grouped(layout.at_anchors(features)), grouped(summaries)]
        acceleration = self.predictor(inputs, depths, anchor_rope, body_rope, context.predictor, layout, mode)
        return mode.record("accel", acceleration.reshape(anchors.shape))
