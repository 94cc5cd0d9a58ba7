"""`identify`: fits bodies' properties to recordings."""

import argparse
import dataclasses
import json
from pathlib import Path

from rigidformer_jax.data.splits import SPLITS
from rigidformer_jax.files import atomic, refuse_existing
from rigidformer_jax.terminal import notify, say

FORMAT_VERSION = 1
RESULT = "identified.json"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, required=True, metavar="DIR", help="a folder that `import` wrote")
    parser.add_argument("--dataset", metavar="NAME", help="which of its datasets, if it holds several")
    parser.add_argument(
        "--split", nargs="+", choices=SPLITS, help="the recordings to use (default: train and validation, or else test)"
    )
    parser.add_argument(
        "--fit",
        nargs="+",
        choices=("friction", "restitution", "mass", "inertia"),
        default=["friction", "restitution"],
        help="the properties to fit (default: friction restitution)",
    )
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help=f"a new folder, for {RESULT}")


def run(args: argparse.Namespace) -> None:
    refuse_existing(args.out)
    from rigidformer_jax.data.dataset import available_splits, only_dataset, open_dataset
    from rigidformer_jax.training.identification import identify

    name = args.dataset or only_dataset(args.data)
    splits = args.split or [split for split in available_splits(args.data, name) if split != "test"] or ["test"]
    datasets = [open_dataset(args.data, name, split=split) for split in dict.fromkeys(splits)]
    datasets = datasets[:1] if datasets[0].origin.splits_overlap else datasets
    recordings, splits = [each for dataset in datasets for each in dataset.recordings], [x.split for x in datasets]
    with atomic(args.out) as folder:
        notify(f"Fitting {', '.join(args.fit)} to {len(recordings)} recordings of {name} ({' and '.join(splits)}).")
        result = identify(datasets, args.fit)
        about = {"format_version": FORMAT_VERSION, "dataset": name, "splits": splits, "recordings": len(recordings)}
        folder.mkdir()
        (folder / RESULT).write_text(json.dumps(about | dataclasses.asdict(result), indent=2) + "\n")

    floors = {recording.floor._replace(height=0) for recording in recordings}
    for each in result.estimates:
        unit = {"mass": " kg", "inertia": " kg m²"}.get(each.name.split()[0], "")
        interval = f"{each.low:.4g} to {each.high:.4g}"
        found = f"{each.value:.4g}{unit} ({interval})" if each.determined else f"not determined ({interval}{unit} fit)"
        if each.determined and len(floors) == 1 and (factor := getattr(min(floors), each.name, 1)) != 1:
            found += f", so {factor * each.value:.4g} against the floor"
        say(f"{each.body}, {each.name}: {found}; stated {each.stated:.4g}")
    if result.reference:
        say(f"Masses are relative to the stated one of {result.reference}.")
    before, after = (
        f"{position:.2f}% and {rotation:.2f} degrees" for position, rotation in (result.before, result.after)
    )
    say(f"Short rollouts are off by {after}, and by {before} with the stated values.")
    say(f"wrote {args.out / RESULT}")
