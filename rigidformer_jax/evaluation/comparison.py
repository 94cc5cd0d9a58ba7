"""Puts several reports into one table and one plot. Nothing here needs JAX."""

import collections
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from rigidformer_jax.errors import InputError
from rigidformer_jax.evaluation.curves import Curve
from rigidformer_jax.evaluation.formats import METRICS, SCORE_KEYS, Report, Scenes, csv_text, read_report, write_csv
from rigidformer_jax.evaluation.plots import write_comparison_plot
from rigidformer_jax.evaluation.tables import Block, latex_table
from rigidformer_jax.files import PathLike, atomic

# With the last, as many frames as fit a terminal and a page.
_MOST_FRAMES, _USUAL_FRAMES = 4, (50, 100, 200)


def compare(
    reports: Sequence[PathLike],
    out: PathLike,
    *,
    strides: Sequence[int] | None = None,
    frames: Sequence[int] | None = None,
) -> list[Block]:
    """Writes one table and one plot of several reports. Those of other scenes or warm-ups are set apart.

    Args:
        reports: folders that `evaluate` wrote, or their `summary.json`.
        out: a new or empty folder. It gets `table.csv`, `table.tex`, `errors.png` and `errors.pdf`, and for
            imported recordings `scores.csv`: all or none.
        strides: the strides to keep. All are kept by default.
        frames: the scored frames that `table.tex` shows, by default up to four, or for imported recordings their
            scores. `table.csv` has all frames.

    Returns:
        The table's parts, one for each set of scenes and stride.

    Raises:
        InputError: if `out` is taken, a report is missing, damaged or given twice, or none has a stride or a frame.
    """
    read = [read_report(path) for path in reports]
    if not read:
        raise InputError("there is no report to compare.")
    names = _names(read)
    groups: dict[Scenes, dict[str, Report]] = collections.defaultdict(dict)
    for name, report in zip(names, read, strict=True):
        groups[report.scenes][name] = report
    _check_scored("stride", strides, {stride for report in read for stride in report.scored})
    blocks = [block for group in groups.values() for block in _blocks(group, strides, frames, alone=len(groups) == 1)]
    _check_scored("frame", frames, {frame for block in blocks for frame in block.frames})

    with atomic(out) as folder:
        folder.mkdir()
        header = ["name", "report", "data", "data_sha256", "warmup_frames"]
        rows = (row for block in blocks for row in _csv_rows(block))
        write_csv(folder / "table.csv", [*header, "metric", "stride", *Curve._fields], rows)
        if scores := [row for block in blocks for row in _score_rows(block)]:
            write_csv(folder / "scores.csv", [*header, "stride", "predictor", *SCORE_KEYS], scores)
        (folder / "table.tex").write_text(latex_table(blocks), encoding="ascii")
        drawn = [name for name in dict.fromkeys(names) if any(name in block.reports for block in blocks)]
        write_comparison_plot(blocks, drawn, folder / "errors")
    return blocks


def _names(reports: Sequence[Report]) -> list[str]:
    """Each report's label, or else its folder's name. Reports of the same scenes get different names."""
    for index, report in enumerate(reports):
        if any(report.folder.samefile(other.folder) for other in reports[:index]):
            raise InputError(f"{report.folder} is given twice.")
    paths = [Path(os.path.abspath(report.folder)).parts for report in reports]
    places = []
    for path in paths:
        ends = (path[-count:] for count in range(1, len(path) + 1))
        unique = (end for end in ends if sum(other[-len(end) :] == end for other in paths) == 1)
        places.append(str(Path(*next(unique, path))))

    names = [(report.label or place).strip() for report, place in zip(reports, places, strict=True)]
    while True:
        keys = [(report.scenes, name) for report, name in zip(reports, names, strict=True)]
        if len(set(keys)) == len(keys):
            return names
        names = [key[1] + f" ({place})" * (keys.count(key) > 1) for key, place in zip(keys, places, strict=True)]


def _check_scored(what: str, asked: Sequence[int] | None, scored: set[int]) -> None:
    if missing := set(asked or ()) - scored:
        raise InputError(f"no report scores {what} {min(missing)}. They have {', '.join(map(str, sorted(scored)))}.")


def _blocks(
    group: dict[str, Report], strides: Sequence[int] | None, frames: Sequence[int] | None, *, alone: bool
) -> Iterator[Block]:
    first = next(iter(group.values()))
    title = first.title
    if not alone:  # Two sets of scenes may have one description.
        start = "whole recordings" if first.scores else f"{first.warmup_frames} warm-up frames"
        title += f", hash {first.scenes.sha256[:8]}, {start}"
        title += f", bodies {first.scenes.observed_sha256[:8]}" * bool(first.scenes.observed_sha256)
    for stride in sorted({each for report in group.values() for each in report.scored if each in (strides or [each])}):
        members = {name: report for name, report in group.items() if stride in report.scored}
        scored = sorted({frame for report in members.values() for frame in report.scored[stride]})
        usual = scored if len(scored) <= _MOST_FRAMES else (*_USUAL_FRAMES, scored[-1])
        shown = [frame for frame in scored if frame in (frames or (() if first.scores else usual))]
        yield Block(title, stride, members, scored, shown)


def _about(name: str, report: Report) -> list[object]:
    return [*map(csv_text, (name, str(report.folder), report.title, report.scenes.sha256)), report.warmup_frames]


def _csv_rows(block: Block) -> Iterator[list[object]]:
    for name, report in block.reports.items():
        about = _about(name, report)
        for metric in (*METRICS, "position_percent") if report.scores else METRICS:
            for frame in report.scored[block.stride]:
                yield [*about, metric, block.stride, *report.curves[block.stride][metric].at(frame).values()]


def _score_rows(block: Block) -> Iterator[list[object]]:
    for name, report in block.reports.items():
        for who, cell in report.scores.get(block.stride, {}).items():
            yield [*_about(name, report), block.stride, who, *cell.values()]
