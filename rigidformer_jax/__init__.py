"""RigidFormer in JAX."""
