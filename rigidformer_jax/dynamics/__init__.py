"""Motion: one step, and many."""
