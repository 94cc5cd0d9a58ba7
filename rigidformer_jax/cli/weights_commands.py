"""The commands that write and check weights: `export`, `convert` and `parity`."""

import argparse
import itertools
import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rigidformer_jax.files import atomic, check_new_file, refuse_existing
from rigidformer_jax.terminal import say

_NETWORK = "the class of a network of your own"
_PARITY_TITLES = {
    "stages": "one step from the true frames",
    "rollout": "rollout",
    "updates": "training updates (relative)",
    "completion": "the completion network",
}


def export_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="RUN", type=Path, help="the run folder")
    parser.add_argument("--weights", choices=("ema", "raw"), required=True, help="the averaged or the raw weights")
    parser.add_argument(
        "--checkpoint", type=_checkpoint, help="latest, best by validation, or an update (default: the run's result)"
    )
    parser.add_argument("--out", type=Path, required=True, help=".safetensors file to write")
    parser.add_argument("--network", metavar="MODULE:NAME", help=_NETWORK)


def _checkpoint(text: str) -> str | int:
    if text not in ("latest", "best") and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not latest, best or the number of an update")
    return int(text) if text.isdecimal() else text


def run_export(args: argparse.Namespace) -> None:
    from rigidformer_jax.networks.weights import save
    from rigidformer_jax.training.run_folder import read_model

    check_new_file(args.out)
    model = read_model(args.folder, args.weights, args.checkpoint, args.network)
    save(model, args.out)
    say(f"wrote {args.out}: {model.source}")


def convert_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="IN", help="a .pth, .pt or .safetensors file, a run folder or a name")
    parser.add_argument("target", metavar="OUT", type=Path, help="a new .safetensors or .pth file")
    parser.add_argument("--weights", choices=("ema", "raw"), help="which to take from a source that holds both")
    parser.add_argument("--network", metavar="MODULE:NAME", help=_NETWORK)


def run_convert(args: argparse.Namespace) -> None:
    from porting.convert import convert

    convert(args.source, args.target, args.weights, args.network)
    say(f"wrote {args.target}")


def parity_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--reference", metavar="AUTHOR_CHECKOUT", type=Path, required=True, help="a checkout of the author's code"
    )
    weights = parser.add_mutually_exclusive_group()
    weights.add_argument("--weights", metavar="W", help="a .pth or .safetensors file, a run folder or an official name")
    weights.add_argument("--size", choices=("released", "small"), help="of synthetic weights; released by default")
    parser.add_argument("--scene", metavar="FILE.npz", type=Path, help="scenes to use instead of the built-in ones")
    parser.add_argument("--out", type=Path, help="the JSON report; parity-DATE-TIME.json by default")


def run_parity(args: argparse.Namespace) -> int:
    from porting.parity.compare import compare

    out = args.out or Path(time.strftime("parity-%Y%m%d-%H%M%S.json"))
    refuse_existing(out)
    print("Running both sides. Compiling ours takes a few minutes the first time.", flush=True)
    report = compare(args.reference, args.weights, args.scene, args.size or "released")
    _print_parity(report)
    with atomic(out) as scratch:
        scratch.write_text(json.dumps(report, indent=2) + "\n")
    say(f"wrote {out}")
    return 0 if report["passed"] else 1


def _print_parity(report: Mapping[str, Any]) -> None:
    for key in ("weights", "scenes", "tolerances"):
        say(f"{key}: {report[key]}")
    for section, rows in itertools.groupby(report["rows"], lambda row: row["section"]):
        print(f"\n{_PARITY_TITLES[section]:<32}{'size':>10}{'difference':>12}{'tolerance':>12}")
        for row in rows:
            size, difference, tolerance = (
                "not finite" if row[name] is None else f"{row[name]:.1e}"
                for name in ("size", "difference", "tolerance")
            )
            print(f"  {row['name']:<30}{size:>10}{difference:>12}{tolerance:>12}  {row['verdict']}")
        if nearest := report["nearest"].get(section):
            print("  nearest obstacles of {points} points: {ties} ties, {mismatches} mismatches".format(**nearest))
    if noisy := len(report["noisy_gradients"]):
        print(f"  {noisy} tensors have a gradient that rounding decides, and the report names them")
    print(f"\n{'passed' if report['passed'] else 'FAILED'}")
    if unclear := sum(row["verdict"] == "inconclusive" for row in report["rows"]):
        print(f"Inconclusive rows: {unclear}. Rounding alone moves the author's own results too far to judge them.")
