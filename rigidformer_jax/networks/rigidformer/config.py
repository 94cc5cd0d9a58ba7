"""The network's sizes."""

import dataclasses

from rigidformer_jax.errors import InputError, check_model_size

LEVELS = 3  # subsets of a body's points that the encoder pools: a half, a quarter and an eighth
LAYERS = 4  # of the released decoder
SCALES = 4  # outputs of the decoder that the predictor reads
REGISTERS = 16


@dataclasses.dataclass(frozen=True)
class NetworkConfig:
    """The defaults are the released model's."""

    token_width: int = 768
    heads: int = 6
    rope_frequencies: int = 16
    point_width: int = 1024
    anchor_width: int = 256
    feedforward_width: int = 1920
    depth: int = LAYERS  # the decoder's layers

    def __post_init__(self) -> None:
        for field in dataclasses.fields(NetworkConfig):
            check_model_size(field.name, getattr(self, field.name))
        if self.token_width % (2 * self.heads):
            raise InputError(f"model.token_width ({self.token_width}) must be a multiple of twice model.heads.")
        if 6 * self.rope_frequencies > self.head_width:
            raise InputError(f"model.rope_frequencies can be at most a sixth of a head's width, {self.head_width}.")

    @property
    def head_width(self) -> int:
        return self.token_width // self.heads
