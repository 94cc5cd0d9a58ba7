"""The author's completion network: two PointNet stages, and a perceptron that writes out the surface's points."""

import dataclasses
import itertools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float

from rigidformer_jax.errors import InputError, check_model_size
from rigidformer_jax.geometry.arrays import amax, amin
from rigidformer_jax.geometry.camera import MOST_POINTS
from rigidformer_jax.networks.layers import Dense
from rigidformer_jax.networks.network import Mode, Network
from rigidformer_jax.networks.precision import widen
from rigidformer_jax.networks.rigidformer.points import Points


@dataclasses.dataclass(frozen=True)
class CompletionConfig:
    """The defaults are the author's."""

    input_points: int = 256
    output_points: int = 512
    latent_width: int = 512
    first_width: int = 512  # of the decoder's two hidden layers
    second_width: int = 1024

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            check_model_size(name, value)
            if name.endswith("points") and value > MOST_POINTS:
                raise InputError(f"model.{name} is {value}, but a body in a view has at most {MOST_POINTS} points.")


class ViewFrames(NamedTuple):
    """Each body's begins at the mean of its seen points. z is up, and x is level and points towards the camera."""

    origin: Float[np.ndarray, "B 1 3"]
    axes: Float[np.ndarray, "B 3 3"]  # as columns
    viewpoint: Float[np.ndarray, "B 3"]  # the origin's height, the sine of the camera's elevation, its distance / 10

    @classmethod
    def of(cls, means: Float[np.ndarray, "B 3"], eyes: Float[np.ndarray, "B 3"]) -> "ViewFrames":
        x, y, z = (eyes - means).T
        azimuth, distance = np.where(np.hypot(x, y) > 1e-9, np.arctan2(y, x), 0), np.sqrt(x**2 + y**2 + z**2)
        cos, sin, zero = np.cos(azimuth), np.sin(azimuth), np.zeros(len(means))
        axes = np.array([[cos, -sin, zero], [sin, cos, zero], [zero, zero, 1 + zero]]).transpose(2, 0, 1)
        return cls(means[:, None], axes, np.column_stack([means[:, 2], z / np.maximum(distance, 1e-9), distance / 10]))

    def from_world(self, points: Float[np.ndarray, "B n 3"]) -> Float[np.ndarray, "B n 3"]:
        return (points - self.origin) @ self.axes

    def to_world(self, points: Float[np.ndarray, "B n 3"]) -> Float[np.ndarray, "B n 3"]:
        return points @ self.axes.mT + self.origin


class Completion(Network):
    """It is stored, trained and converted as the other networks are, but it predicts no motion."""

    kind = "completion"
    config_type = CompletionConfig
    shapes_type = Points

    def __init__(self, config: CompletionConfig, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs=rngs)
        encoder = (3, 64), (64, 128), (256, 256), (256, config.latent_width)
        decoder = config.latent_width + 3, config.first_width, config.second_width, 3 * config.output_points
        self.encoder = nnx.List([Dense.new(*sizes, rngs) for sizes in encoder])
        self.decoder = nnx.List([Dense.new(*sizes, rngs) for sizes in itertools.pairwise(decoder)])

    def surface(
        self, seen: Float[Array, "B n 3"], real: Bool[Array, "B n"], viewpoint: Float[Array, "B 3"], mode: Mode
    ) -> Float[Array, "B output_points 3"]:
        """Points all over each body, its seen side included. Both sets are in its view frame, in metres."""

        def pooled(features: Float[Array, "B n C"]) -> Float[Array, "B C"]:
            return amax(jnp.where(real[..., None], features, -1e4), 1)

        local = self.encoder[1](nnx.relu(self.encoder[0](seen, mode)), mode)
        both = jnp.concatenate(jnp.broadcast_arrays(local, pooled(local)[:, None]), axis=-1)
        x = pooled(self.encoder[3](nnx.relu(self.encoder[2](both, mode)), mode))
        x = nnx.relu(self.decoder[0](jnp.concatenate([x, viewpoint.astype(x.dtype)], axis=-1), mode))
        return widen(self.decoder[2](nnx.relu(self.decoder[1](x, mode)), mode)).reshape(len(x), -1, 3)


def chamfer_terms(
    predicted: Float[Array, "B m 3"], surface: Float[Array, "B n 3"]
) -> tuple[Float[Array, " B"], Float[Array, " B"]]:
    """The mean distance from a predicted point to the nearest of the surface's, and the same the other way."""
    x, y, z = ((predicted[:, :, None, axis] - surface[:, None, :, axis]) ** 2 for axis in range(3))
    there, back = (jnp.sqrt(amin(x + y + z, axis) + 1e-12).mean(axis=1) for axis in (2, 1))
    return there, back
