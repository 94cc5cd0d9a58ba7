"""Exact contact physics, with a learned correction."""
