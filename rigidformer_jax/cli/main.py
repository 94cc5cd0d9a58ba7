"""The `rigidformer-jax` program."""

import argparse
import importlib
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from rigidformer_jax.errors import InputError
from rigidformer_jax.files import cache_dir
from rigidformer_jax.terminal import notify, printable

COMMANDS = {
    "train": "train a model, or continue a run",
    "prepare": "download or simulate a dataset",
    "import": "make a dataset from your own recordings",
    "convert": "write any weights as .safetensors or .pth",
    "parity": "run the author's torch code and this port side by side",
    "export": "write inference weights from a training run",
    "evaluate": "score weights by the benchmark's protocol",
    "predict": "roll out a scene file",
    "demo": "show a physics engine and the model side by side",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))  # It may repeat an argument, such as a file name that the shell filled in.


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command and returns the exit status."""
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = _Parser(prog="rigidformer-jax", description="RigidFormer in JAX.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if argv[:1] == [name]:
            module = importlib.import_module(f"rigidformer_jax.cli.{name}_command")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    args, args_left = parser.parse_known_args(argv)
    if "overrides" in args:
        args.overrides = args_left
    elif args_left:
        parser.error(f"unrecognized arguments: {' '.join(args_left)}")

    # JAX reads this when it is first imported, which is inside `run`.
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache_dir() / "compiled"))
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: notify(f"warning: {message}")
            return args.run(args) or 0
    except (InputError, OSError) as error:
        notify(f"error: {error}")
        return 1
    except KeyboardInterrupt:
        notify("interrupted")
        return 130
