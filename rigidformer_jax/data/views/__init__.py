"""Partial views: what one depth camera sees of a dataset's scenes."""
