"""`train`: starts a run, or continues the one in its folder."""

import argparse
import sys
from pathlib import Path

from rigidformer_jax.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Change any setting with --config.a.b=value, such as --config.data.dir=data."
    parser.set_defaults(overrides=[])
    parser.add_argument("--config", required=True, help="a preset's name, or a Python file with get_config()")
    parser.add_argument("--workdir", type=Path, help="the run folder (default: runs/ and the config's name)")
    parser.add_argument("--stop-after", type=int, metavar="N", help="save and stop once the run has done N updates")
    hosts = parser.add_argument_group("several hosts, where Slurm does not start them")
    hosts.add_argument("--coordinator", metavar="HOST:PORT", help="the address of process 0")
    hosts.add_argument("--num-processes", type=int)
    hosts.add_argument("--process-id", type=int)


def run(args: argparse.Namespace) -> int:
    from rigidformer_jax.api import load
    from rigidformer_jax.cli.configs import read_config
    from rigidformer_jax.training.devices import join_hosts
    from rigidformer_jax.training.run import train

    if args.stop_after is not None and args.stop_after < 0:
        raise InputError("--stop-after cannot be negative.")
    config = read_config(args.config, args.overrides)
    workdir = args.workdir or Path("runs", config.name)
    join_hosts(args.coordinator, args.num_processes, args.process_id)
    outcome = train(config, workdir, load=load, stop_after=args.stop_after)
    if outcome.signal:
        print(f"stopped and saved after update {outcome.updates:,}. The same command continues.", file=sys.stderr)
        return 128 + outcome.signal
    print(f"{workdir} is at update {outcome.updates:,}")
    return 0
