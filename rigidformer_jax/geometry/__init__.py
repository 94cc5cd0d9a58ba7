"""Poses, rigid fits, nearest points and point orders. Nothing here knows of networks."""
