"""Makes datasets from users' own recordings."""
