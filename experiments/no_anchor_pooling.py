"""An ablation: the fast recipe without Anchor-Vertex Pooling. docs/extending.md has the commands.

rigidformer-jax train --config experiments/no_anchor_pooling.py --config.data.dir=data
"""

from jaxtyping import Array, Float
from ml_collections import ConfigDict

import rigidformer_jax as rf
from rigidformer_jax import presets


class NoAnchorPooling(rf.RigidFormer):
    def anchor_inputs(self, features: Float[Array, "... 4 F"], summaries: Float[Array, "... 4 A"]) -> Array:
        return features


def get_config() -> ConfigDict:
    config = presets.movi_a_fast()
    config.name = "no_anchor_pooling"
    config.model.kind = "no_anchor_pooling:NoAnchorPooling"
    return config
