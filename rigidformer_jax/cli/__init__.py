"""Flags and messages. Each command's module has `add_arguments` and `run`, and imports the rest only inside `run`."""
