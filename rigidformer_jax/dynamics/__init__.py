"""From accelerations to motion: one step, and many."""
