"""The type of the arrays in a packed batch."""

from typing import Any, TypeAlias

# A NumPy array where the batch is built, and a JAX array once it is on a device.
Data: TypeAlias = Any
