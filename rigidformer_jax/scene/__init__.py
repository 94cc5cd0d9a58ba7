"""Scenes as users give them, and their checks. All of it runs on the host."""
