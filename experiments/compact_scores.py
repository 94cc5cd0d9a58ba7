"""The accuracy tables of docs/compact.md.

    python -m experiments.compact_scores --data data --split test --out scores [--weights W] [--datasets ...]

Each dataset is evaluated into a folder under `out`. The varied scenes are also listed by their kind.
"""

import argparse
import csv
import statistics
from collections.abc import Iterator
from pathlib import Path

import rigidformer_jax as rf
from rigidformer_jax.engines import varied
from rigidformer_jax.evaluation.report import evaluate

# Stride and frame.
COLUMNS = ((1, 50), (1, 100), (1, 200), (1, 400), (5, 100), (10, 100))


def table_rows(name: str, folder: Path) -> Iterator[str]:
    """Position error in metres and rotation error in degrees, for the model and for free flight."""
    with (folder / "scenes.csv").open(newline="") as file:
        scenes = list(csv.DictReader(file))
    kinds = sorted({row["scene"].split("_")[0] for row in scenes}) if name == varied.NAME else []
    for kind in ("", *kinds):
        for label, prefix in (("", ""), (", free flight", "free_flight_")):
            cells = []
            for column in COLUMNS:
                rows = [
                    r for r in scenes if (int(r["stride"]), int(r["frame"])) == column and r["scene"].startswith(kind)
                ]
                position, rotation = (
                    statistics.fmean(float(row[prefix + metric]) for row in rows)
                    for metric in ("position_rmse", "rotation_rmse_deg")
                )
                cells.append(f"{position:.3f} / {rotation:.2f}")
            yield f"| {name} {kind}{label} | {' | '.join(cells)} |"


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
        evaluate(model, rf.open_dataset(args.data, name, split=args.split), args.out / name)
        print(*table_rows(name, args.out / name), sep="\n", flush=True)


if __name__ == "__main__":
    main()
