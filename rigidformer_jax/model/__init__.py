"""The released network. Shapes use the letters of `scene/layout.py`; H is heads and d the width of one."""

import rigidformer_jax.jax_fixes  # noqa: F401  It must precede flax.nnx.
