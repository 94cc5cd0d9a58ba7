"""Physics engines: each turns a scene's start into poses. Nothing here imports JAX."""
