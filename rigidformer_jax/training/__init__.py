"""Training: the loss and the update, the devices that share it, and the run that repeats it."""

import rigidformer_jax.jax_fixes  # noqa: F401  It must precede flax.nnx.
