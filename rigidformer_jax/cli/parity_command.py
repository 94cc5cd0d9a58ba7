"""`parity`: the author's torch code and this port, side by side."""

import argparse
import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rigidformer_jax.files import atomic, refuse_existing
from rigidformer_jax.terminal import say

_TITLES = {
    "stages": "one step from the true frames",
    "rollout": "rollout",
    "updates": "training updates (relative)",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--reference", metavar="AUTHOR_CHECKOUT", type=Path, required=True, help="a checkout of the author's code"
    )
    weights = parser.add_mutually_exclusive_group()
    weights.add_argument("--weights", metavar="W", help="a .pth or .safetensors file, a run folder or an official name")
    weights.add_argument("--size", choices=("released", "small"), help="of synthetic weights; released by default")
    parser.add_argument("--scene", metavar="FILE.npz", type=Path, help="scenes to use instead of the built-in ones")
    parser.add_argument("--out", type=Path, help="the JSON report; parity-DATE-TIME.json by default")


def run(args: argparse.Namespace) -> int:
    from porting.parity.compare import compare

    out = args.out or Path(time.strftime("parity-%Y%m%d-%H%M%S.json"))
    refuse_existing(out)
    print("Running both sides. Compiling ours takes a few minutes the first time.", flush=True)
    report = compare(args.reference, args.weights, args.scene, args.size or "released")
    _show(report)
    with atomic(out) as scratch:
        scratch.write_text(json.dumps(report, indent=2) + "\n")
    say(f"wrote {out}")
    return 0 if report["passed"] else 1


def _show(report: Mapping[str, Any]) -> None:
    for key in ("weights", "scenes", "tolerances"):
        say(f"{key}: {report[key]}")
    for section, title in _TITLES.items():
        print(f"\n{title:<32}{'size':>10}{'difference':>12}{'tolerance':>12}")
        for row in (row for row in report["rows"] if row["section"] == section):
            size, difference, tolerance = (
                "not finite" if row[name] is None else f"{row[name]:.1e}"
                for name in ("size", "difference", "tolerance")
            )
            print(f"  {row['name']:<30}{size:>10}{difference:>12}{tolerance:>12}  {row['verdict']}")
        print(
            "  nearest obstacles of {points} points: {ties} ties, {mismatches} mismatches".format(
                **report["nearest"][section]
            )
        )
    if noisy := len(report["noisy_gradients"]):
        print(f"  {noisy} tensors have a gradient that rounding decides, and the report names them")
    print(f"\n{'passed' if report['passed'] else 'FAILED'}")
    if unclear := sum(row["verdict"] == "inconclusive" for row in report["rows"]):
        print(f"Inconclusive rows: {unclear}. Rounding alone moves the author's own results too far to judge them.")
