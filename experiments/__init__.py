"""The scripts behind every figure in the docs. Run them from the project's folder, with `python -m`."""
