"""A physics engine and the model, side by side."""
