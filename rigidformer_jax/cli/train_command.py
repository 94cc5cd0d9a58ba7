"""`train`: starts a run, or continues the one in its folder."""

import argparse
import functools
from pathlib import Path
from typing import Any

from rigidformer_jax.errors import InputError
from rigidformer_jax.garbage import collector_paused
from rigidformer_jax.terminal import notify, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Change any setting with --config.a.b=value, such as --config.data.dir=data."
    parser.set_defaults(overrides=[])
    parser.add_argument("--config", help="a preset's name, a Python file with get_config(), or RUN/config.json")
    parser.add_argument("--print-config", action="store_true", help="print the resolved settings, and do not train")
    parser.add_argument("--workdir", type=Path, help="the run folder (default: RUN, or runs/ and the config's name)")
    parser.add_argument("--resume", type=Path, metavar="RUN", help="continue RUN in --workdir, and leave it as it is")
    parser.add_argument("--stop-after", type=int, metavar="N", help="save and stop once the run has done N updates")
    hosts = parser.add_argument_group("several hosts, where Slurm does not start them")
    hosts.add_argument("--coordinator", metavar="HOST:PORT", help="the address of process 0")
    hosts.add_argument("--num-processes", type=int)
    hosts.add_argument("--process-id", type=int)


def run(args: argparse.Namespace) -> int:
    with collector_paused():
        from ml_collections import ConfigDict

        from rigidformer_jax import api
        from rigidformer_jax.cli.configs import read_config
        from rigidformer_jax.networks.model import Model, settings_of
        from rigidformer_jax.training.devices import is_primary, join_hosts
        from rigidformer_jax.training.finetuning import in_words
        from rigidformer_jax.training.recipe import check_config, is_custom, is_finetuning
        from rigidformer_jax.training.run import run_to_continue, train
        from rigidformer_jax.training.run_folder import RECORD, RunFolder

    if args.stop_after is not None and args.stop_after < 0:
        raise InputError("--stop-after cannot be negative.")
    if args.resume:
        if not args.workdir or args.workdir.resolve().is_relative_to(args.resume.resolve()):
            raise InputError(f"--resume needs a --workdir outside it. --config {args.resume / RECORD} continues there.")
        RunFolder(args.resume).description()
    elif not args.config:
        raise InputError("give --config, such as --config movi_a_fast, or --resume.")
    source, load = args.config or str(args.resume / RECORD), functools.cache(api.load)
    config_file = Path(source) if source.endswith(".py") else None

    def starting_weights(config: ConfigDict) -> Model:
        kind = config.model.kind
        return load(config.init_from, network=kind) if is_custom("model.kind", kind) else load(config.init_from)

    def workdir_of(config: ConfigDict) -> Path:
        beside = RunFolder(Path(source).parent)
        own = (config_file or beside.record == Path(source)) and beside.exists() and beside.latest.updates()
        return args.workdir or (beside.path if own else Path("runs", config.name))

    def starting_model(config: ConfigDict) -> dict[str, Any]:
        # A run that has begun needs its starting weights no more.
        begun = run_to_continue(RunFolder(workdir_of(config)), args.resume)
        if begun.latest.updates():
            return begun.description()["model"]
        return settings_of(starting_weights(config).network)

    if not args.print_config:
        join_hosts(args.coordinator, args.num_processes, args.process_id)
    config = read_config(source, args.overrides, starting_model)
    if args.print_config:
        check_config(config)
        print(config.to_json(indent=2))
        return 0
    workdir = workdir_of(config)
    outcome = train(
        config,
        workdir,
        load=lambda name: starting_weights(config) if name == config.init_from else load(name),
        stop_after=args.stop_after,
        resume=args.resume,
        config_file=config_file,
    )
    if outcome.signal:
        notify(f"stopped and saved after update {outcome.updates:,}. The same command continues.")
        return 128 + outcome.signal
    say(f"{workdir} is at update {outcome.updates:,}")
    folder = RunFolder(workdir)
    if is_finetuning(config) and is_primary() and (best := folder.best_update()) is not None:
        say(f"validation error before: {in_words(folder.description()['finetuning']['before'])}")
        result = f"those of update {best:,}" if best else "the starting ones, since none scored better"
        say(f"validation error after:  {in_words(folder.best.about(best))}. The run's weights are {result}.")
    return 0
