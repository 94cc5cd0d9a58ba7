"""Moves values between bodies and the contacts that others have with them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from rigidformer_jax.networks.compact.contacts import FLOOR_CONTACTS

# In groups up to this length, a product with a one-hot matrix is faster than a scatter, and is reproducible.
_SHORT_GROUP = 64


class Partners(NamedTuple):
    slot: Int[Array, "O pairs"]
    group_length: int

    def _of_pairs(self, values: Float[Array, "O width"]) -> Float[Array, "O pairs width"]:
        if self.group_length > _SHORT_GROUP:
            return values[self.slot]
        grouped = values.reshape(-1, self.group_length, values.shape[-1])
        chosen = jax.nn.one_hot(
            self.slot.reshape(len(grouped), -1) % self.group_length, self.group_length, dtype=values.dtype
        )
        return jnp.matmul(chosen, grouped, precision="highest").reshape(*self.slot.shape, -1)

    def of(self, values: Float[Array, "O width"], floor: tuple[float, ...] | float = 0.0) -> Float[Array, "O C width"]:
        """For each contact, its partner's values."""
        floors = jnp.broadcast_to(jnp.asarray(floor, values.dtype), (len(values), FLOOR_CONTACTS, values.shape[-1]))
        return jnp.concatenate([floors, self._of_pairs(values)], axis=1)

    def received(self, values: Float[Array, "O C width"]) -> Float[Array, "O width"]:
        """For each body, the sum over the contacts whose partner it is."""
        (total,) = jax.linear_transpose(self._of_pairs, values[:, 0])(values[:, FLOOR_CONTACTS:])
        return total
