"""How a network starts, and the scale at which the optimizer sees each tensor. Stored weights are always plain ones."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from rigidformer_jax.networks.network import Tensors
from rigidformer_jax.scene.environment import FRAME_RATE, GRAVITY

# For the vector to the obstacle, the last step and the displacement since the start; then mass, friction, restitution.
_FEATURES = np.repeat(np.array([4, 15, 0.5, 0.5, 3], np.float32), [3, 3, 3, 1, 2])
_FREQUENCIES = 0.3


@dataclasses.dataclass(frozen=True)
class Standard:
    """The network as it is defined."""

    frame_rate: float = FRAME_RATE

    def scales(self, parameters: Tensors) -> dict[str, Float[np.ndarray, "..."]]:
        """The factor from the optimizer's parameter to the weight, for the tensors where it is not 1."""
        return {}

    def start(self, drawn: Tensors) -> Tensors:
        """The first weights, from those that the network drew."""
        return drawn


class Scaled(Standard):
    """For the paper's network, whose inputs and outputs are in raw units: it reads steps of 1e-2 beside distances of 1,
    and writes accelerations of 1e-4. These scales bring all to about 1, and the network starts in free fall.
    """

    def scales(self, parameters: Tensors) -> dict[str, Float[np.ndarray, "..."]]:
        scales = {name: np.array(2e-3, np.float32) for name in ("predictor.out.kernel", "predictor.out.bias")}
        for name in ("encoder.trunk_dense.0.kernel", "predictor.query.kernel"):
            scales[name] = np.pad(_FEATURES, (0, len(parameters[name]) - len(_FEATURES)), constant_values=1)[:, None]
        for name in parameters:
            if name.endswith(".film.hidden.kernel"):  # Its rows read the stride and the stride's square.
                scales[name] = np.array([[0.3], [0.03]], np.float32)
            elif ".film.out." in name:
                scales[name] = np.array(0.1, np.float32)
        return scales

    def start(self, drawn: Tensors) -> Tensors:
        weights = drawn | {name: drawn[name] * scale for name, scale in self.scales(drawn).items()}
        return weights | {
            "predictor.out.kernel": 0 * drawn["predictor.out.kernel"],
            "predictor.out.bias": jnp.array(np.divide(GRAVITY, self.frame_rate**2), jnp.float32),
            "frequencies": _FREQUENCIES * drawn["frequencies"],
        }
