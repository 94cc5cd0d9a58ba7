"""Runs the author's torch code and this port side by side."""
