"""The `rigidformer-jax` program."""

import argparse
import warnings
from collections.abc import Sequence
from typing import NoReturn

from rigidformer_jax.cli import data_commands as data
from rigidformer_jax.cli import identify_command as identify
from rigidformer_jax.cli import rollout_commands as rollouts
from rigidformer_jax.cli import train_command as train
from rigidformer_jax.cli import weights_commands as weights
from rigidformer_jax.errors import InputError
from rigidformer_jax.terminal import notify, printable

# Each command's summary, the function that adds its flags, and the one that runs it.
COMMANDS = {
    "train": ("train a model, or continue a run", train.add_arguments, train.run),
    "prepare": ("download or simulate a dataset", data.prepare_arguments, data.run_prepare),
    "import": ("make a dataset from your own recordings", data.import_arguments, data.run_import),
    "identify": ("fit friction, restitution, mass or inertia to recordings", identify.add_arguments, identify.run),
    "convert": ("write any weights as .safetensors or .pth", weights.convert_arguments, weights.run_convert),
    "parity": ("run the author's torch code and this port side by side", weights.parity_arguments, weights.run_parity),
    "export": ("write inference weights from a training run", weights.export_arguments, weights.run_export),
    "evaluate": ("score weights by the benchmark's protocol", rollouts.evaluate_arguments, rollouts.run_evaluate),
    "compare": ("make one table and one plot of several reports", rollouts.compare_arguments, rollouts.run_compare),
    "predict": ("roll out a scene file", rollouts.predict_arguments, rollouts.run_predict),
    "demo": ("show a physics engine and the model side by side", rollouts.demo_arguments, rollouts.run_demo),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))  # It may repeat an argument, such as a file name that the shell filled in.


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command and returns the exit status."""
    parser = _Parser(prog="rigidformer-jax", description="RigidFormer in JAX.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (summary, add_arguments, run) in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        add_arguments(command)
        command.set_defaults(run=run)
    args, args_left = parser.parse_known_args(argv)
    if "overrides" in args:
        args.overrides = args_left
    elif args_left:
        parser.error(f"unrecognized arguments: {' '.join(args_left)}")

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
