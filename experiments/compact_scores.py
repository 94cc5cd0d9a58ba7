"""The accuracy tables of docs/compact.md.

    python -m experiments.compact_scores --data data --split test --out scores [--weights W] [--datasets ...]

Each dataset is evaluated into a folder under `out`. The varied scenes are also listed by their kind.
"""

import argparse
import csv
import statistics
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import rigidformer_jax as rf
from rigidformer_jax.data.dataset import Dataset
from rigidformer_jax.engines import varied
from rigidformer_jax.evaluation.report import evaluate

# Stride and frame.
COLUMNS = ((1, 50), (1, 100), (1, 200), (1, 400), (5, 100), (10, 100))
_STANDING = 0.03  # metres that a body may move sideways


def _subsets(dataset: Dataset) -> dict[str, set[str]]:
    """Names of scenes: all, and for the varied ones each kind, and the stacks that nothing hits and that stand."""
    subsets = {dataset.name: {scene.name for scene in dataset.recordings}}
    for scene in dataset.recordings if dataset.name == varied.NAME else ():
        kind = scene.name.split("_")[0]
        subsets.setdefault(kind, set()).add(scene.name)
        if kind == "stack" and np.ptp(scene.positions[..., :2], axis=0).max() < _STANDING:
            subsets.setdefault("standing stack", set()).add(scene.name)
    return subsets


def table_rows(dataset: Dataset, folder: Path) -> Iterator[str]:
    """Position error in metres and rotation error in degrees, for the model and for free flight."""
    with (folder / "scenes.csv").open(newline="") as file:
        scores = list(csv.DictReader(file))
    for subset, names in _subsets(dataset).items():
        for label, prefix in ((f"{subset} ({len(names)})", ""), ("free flight", "free_flight_")):
            cells = []
            for column in COLUMNS:
                rows = [r for r in scores if (int(r["stride"]), int(r["frame"])) == column and r["scene"] in names]
                position, rotation = (
                    statistics.fmean(float(row[prefix + metric]) for row in rows)
                    for metric in ("position_rmse", "rotation_rmse_deg")
                )
                cells.append(f"{position:.3f} / {rotation:.1f}")
            yield f"| {label} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--weights", default="compact")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--datasets", nargs="+", default=["movi_a", "movi_sphere", "movi_b", varied.NAME])
    parser.add_argument("--split", choices=("validation", "test"), required=True)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    model = rf.load(args.weights)
    print("| scenes |", " | ".join(f"stride {stride}, frame {frame}" for stride, frame in COLUMNS), "|")
    for name in args.datasets:
        dataset = rf.open_dataset(args.data, name, split=args.split)
        evaluate(model, dataset, args.out / name)
        print(*table_rows(dataset, args.out / name), sep="\n", flush=True)


if __name__ == "__main__":
    main()
