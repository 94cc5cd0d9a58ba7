"""The networks, the layers that they share, and their weights."""

import rigidformer_jax.jax_fixes  # noqa: F401  It must precede flax.nnx.
