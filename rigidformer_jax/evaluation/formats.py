"""The files of a report, and how they are read back. Nothing here needs JAX."""

import collections
import contextlib
import csv
import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NotRequired, TypedDict

import numpy as np

from rigidformer_jax.errors import InputError, check_format_version, naming
from rigidformer_jax.evaluation.curves import Curve, Curves, curve_of
from rigidformer_jax.files import PathLike
from rigidformer_jax.terminal import printable

FORMAT_VERSION = 1
METRICS = ("position_rmse", "rotation_rmse_deg", "rotation_mae_deg", "penetration_depth")
# The summary's keys that hold values, and what stands before their metrics in the CSV files.
PREFIXES = {"metrics": "", "free_flight": "free_flight_", "truth": "truth_", "pybullet": "pybullet_"}
TIME_MEANS = ("position_percent", "rotation_mae_deg")  # Their means over frames are a recording's score.
SCORE_KEYS = tuple(name + end for name in TIME_MEANS for end in ("", "_standard_error", "_ci95_low", "_ci95_high"))

Cell = dict[str, float | None]  # by metric; None where it was not measured
Cells = dict[str, dict[str, Cell]]  # by stride and frame, which are strings, as JSON has them


class Summary(TypedDict):
    format_version: int
    label: str | None
    weights: dict[str, str | None]
    data: dict[str, str | float]
    view: str
    completion: dict[str, str | None] | None
    bodies: dict[str, dict[str, int]]  # by stride: how many are `observed`, of `all`
    warmup_frames: int
    metrics: Cells
    free_flight: Cells
    truth: Cells
    published: Cells
    notes: list[str]
    # Only for imported recordings.
    scores: NotRequired[Cells]  # by stride, and by "model", "pybullet" or "free_flight"
    pybullet: NotRequired[Cells]


class Scenes(NamedTuple):
    """What a report was scored on. Errors can be compared only where this is equal."""

    sha256: str
    warmup_frames: int | None  # None for imported recordings, where each model starts as early as it can
    observed_sha256: str = ""  # of the bodies that a partial view scores


class Report(NamedTuple):
    """What `compare` needs of a report."""

    folder: Path
    label: str | None
    scenes: Scenes
    title: str  # the scenes, in words
    frame_rate: float
    scored: dict[int, dict[int, int]]  # by stride and scored frame: how many scenes reach it
    num_scenes: int
    curves: Curves
    warmup_frames: int
    scores: dict[int, dict[str, Cell]]  # as in the summary, and empty unless the recordings are imported


def data_title(summary: Summary) -> str:
    data = summary["data"]
    title = f"{data['name']}, {data['scenes']} {data['split']} scene{'s' * (data['scenes'] != 1)} ({data['scope']})"
    return title + ", observed bodies" * ("observed_sha256" in data)


def check_label(label: str | None) -> None:
    if label is not None and not (isinstance(label, str) and label.strip()):
        raise InputError(f"the label is {label!r}, but it must be some text.")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Users' text must have passed through `csv_text`."""
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(header)
        writer.writerows(rows)


def csv_numbers(values: np.ndarray) -> list[Any]:
    """NaN becomes None, which is written as an empty cell."""
    return np.where(np.isnan(values), np.array(None), values).tolist()


def csv_text(name: str) -> str:
    """Keeps a spreadsheet from running a name as a formula, even one that ends a cell at a semicolon."""
    return re.sub(r"(^|;)(?=[\s\"]*[=+@-])", r"\1'", printable(name))


def write_curves(curves: Curves, path: Path) -> None:
    """A CSV file with a row for each metric, stride and frame."""
    rows = (
        (metric, stride, *row)
        for stride, by_metric in curves.items()
        for metric, curve in by_metric.items()
        for row in zip(*map(csv_numbers, curve), strict=True)
    )
    write_csv(path, ["metric", "stride", *Curve._fields], rows)


def read_report(path: PathLike) -> Report:
    """Reads a report's folder, or the one that holds this `summary.json`.

    Version 0.1.0 wrote no `curves.csv`. There the curves come from `scenes.csv`, and have only the scored frames.
    """
    path = Path(path)
    folder = path.parent if path.name == "summary.json" and path.is_file() else path
    if not (folder / "summary.json").is_file():
        cause = "it is not a report" if path.exists() else "there is no such report"
        raise InputError(f"{path}: {cause}. Name a folder that `evaluate` wrote, or the summary.json in it.")
    with _reading(folder / "summary.json"):
        summary = json.loads((folder / "summary.json").read_bytes())
        check_format_version(summary["format_version"], FORMAT_VERSION)
        check_label(summary.get("label"))
        data, warmup, is_imported = summary["data"], int(summary["warmup_frames"]), "scores" in summary
        cells = {int(s): {int(f): cell for f, cell in row.items()} for s, row in summary["metrics"].items()}
        means = {
            (stride, frame, metric): None if cell[metric] is None else float(cell[metric])
            for stride, row in cells.items()
            for frame, cell in row.items()
            for metric in METRICS
        }
        if not (cells and all(cells.values())):
            raise ValueError("it holds no scores")
        empty = curve_of(np.empty(0, int), np.empty((0, 0)))
        report = Report(
            folder,
            summary.get("label"),
            Scenes(str(data["sha256"]), None if is_imported else warmup, str(data.get("observed_sha256", ""))),
            data_title(summary),
            float(data["frame_rate"]),
            {stride: {frame: int(row[frame]["scenes"]) for frame in sorted(row)} for stride, row in cells.items()},
            int(data["scenes"]),
            {stride: dict.fromkeys((*METRICS, *TIME_MEANS), empty) for stride in cells},
            warmup,
            {stride: _scores(summary["scores"][str(stride)]) for stride in cells} if is_imported else {},
        )

    source = folder / "curves.csv" if (folder / "curves.csv").exists() else folder / "scenes.csv"
    with _reading(source), source.open(newline="", encoding="utf-8-sig") as file:
        read = _stored_curves if source.name == "curves.csv" else _curves_from_scenes
        for stride, metric, curve in read(csv.DictReader(file)):
            report.curves[stride][metric] = curve
        for (stride, frame, metric), mean in means.items():
            found = report.curves[stride][metric].at(frame)["mean"]
            if (found is None) != (mean is None) or not math.isclose(found or 0, mean or 0, rel_tol=1e-6, abs_tol=1e-9):
                raise ValueError(f"it disagrees with summary.json on {metric} at stride {stride}, frame {frame}")
    return report


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    with naming(path):
        try:
            yield
        except InputError:
            raise
        except FileNotFoundError:
            raise InputError("it is missing from the report.") from None
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError, csv.Error) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise InputError(f"it is damaged, or `evaluate` did not write it ({cause}).") from None


def _scores(cells: dict[str, Cell]) -> dict[str, Cell]:
    return {
        who: {key: None if (value := cells[who][key]) is None else float(value) for key in SCORE_KEYS}
        for who in ("model", "free_flight", *cells.keys() & {"pybullet"})
    }


def _stored_curves(rows: Iterable[dict[str, str]]) -> Iterator[tuple[int, str, Curve]]:
    tables = collections.defaultdict(list)
    for row in rows:
        numbers = [int(row["frame"]), int(row["scenes"]), *(_number(row[name]) for name in Curve._fields[2:])]
        tables[int(row["stride"]), row["metric"]].append(numbers)
    for (stride, metric), table in tables.items():
        yield stride, metric, Curve(*map(np.array, zip(*sorted(table), strict=True)))


def _curves_from_scenes(rows: Iterable[dict[str, str]]) -> Iterator[tuple[int, str, Curve]]:
    tables: dict[int, dict[int, list[list[float]]]] = collections.defaultdict(lambda: collections.defaultdict(list))
    for row in rows:
        tables[int(row["stride"])][int(row["frame"])].append([_number(row[metric]) for metric in METRICS])
    for stride, by_frame in tables.items():
        frames = sorted(by_frame)
        values = np.full((len(frames), max(map(len, by_frame.values())), len(METRICS)), np.nan)
        for padded, frame in zip(values, frames, strict=True):
            padded[: len(by_frame[frame])] = by_frame[frame]
        for index, metric in enumerate(METRICS):
            yield stride, metric, curve_of(np.array(frames), values[..., index])


def _number(text: str | None) -> float:
    if text is None:
        raise ValueError("a row is cut short")
    if math.isinf(value := float(text or "nan")):
        raise ValueError(f"it holds {text}")
    return value
