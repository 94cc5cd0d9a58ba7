"""Tables for people to read: a report's for the terminal, and a comparison's for the terminal and for LaTeX."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from rigidformer_jax.evaluation.formats import TIME_MEANS, Cell, Report, Summary, data_title
from rigidformer_jax.evaluation.latex import escape
from rigidformer_jax.terminal import printable

_MEANS = "All are means over scenes, ± half the width of their 95% confidence interval, which needs two scenes."
_LEGEND = (
    "Errors are position RMSE / rotation RMSE, and MAE is the rotation's. Penetration is that of each scene's deepest "
    f"pair of bodies. {_MEANS}"
)
_SCORES = "Mean over each recording's frames"
_SCORE_HEADINGS = ("position (% of size)", "rotation (deg)")
_SCORE_LEGEND = (
    "Errors are the centre's, in % of the body's longest side, and the geodesic angle, averaged over each recording's "
    f"frames. {_MEANS}"
)
# A comparison's metrics: the heading, the factor from the stored unit, and the decimals.
_COMPARED = {
    "position_rmse": ("Position RMSE (m)", 1, 4),
    "rotation_rmse_deg": ("Rotation RMSE (deg)", 1, 2),
    "penetration_depth": ("Penetration (mm)", 1000, 1),
}


def headline(summary: Summary) -> list[str]:
    """What was scored, and on what."""
    source, label = summary["weights"]["source"], summary["label"]
    weights = source if label is None else f"{label} ({source})"
    lines = [f"Weights: {weights}", f"Data: {data_title(summary)}"]
    if summary["view"] != "full":
        by = f", by {summary['completion']['source']}" if summary["completion"] else ""
        lines.append(f"View: {summary['view']}{by}")
    return list(map(printable, lines))


def report_tables(summary: Summary) -> Group:
    # `Text` keeps rich from reading brackets in users' names as markup.
    parts: list[RenderableType] = [Text(line, style="bold") for line in headline(summary)]
    for stride in summary["metrics"]:
        observed = ": {observed} of {all} bodies observed".format(**summary["bodies"][stride])
        heading = f"\nStride {stride}" + observed * (summary["view"] != "full")
        parts += [Text(heading, style="bold"), (_score_table if "scores" in summary else _table)(summary, stride)]
    legend = _SCORE_LEGEND if "scores" in summary else _LEGEND
    return Group(*parts, Text(), *(Text(printable(note)) for note in (legend, *summary["notes"])))


def _score_table(summary: Summary, stride: str) -> Table:
    names = {"model": "model"} if summary["weights"]["sha256"] else {}
    names |= {"pybullet": "PyBullet", "free_flight": "free flight"}
    table = Table("", *(Column(heading, justify="right") for heading in _SCORE_HEADINGS), box=None, pad_edge=False)
    for who, cell in summary["scores"][stride].items():
        if who in names:
            table.add_row(names[who], *_score_row(cell))
    return table


def _score_row(cell: Cell) -> list[str]:
    return [_mean({"mean": cell[name], "ci95_high": cell[f"{name}_ci95_high"]}, 1, 2) for name in TIME_MEANS]


def _table(summary: Summary, stride: str) -> Table:
    cells, is_model = summary["metrics"][stride], summary["weights"]["sha256"] is not None
    table = Table(box=None, pad_edge=False)
    for frame, cell in cells.items():
        baseline, truth = summary["free_flight"][stride][frame], summary["truth"][stride][frame]
        # By heading: the means, and their margins, which get a line of their own to keep within 80 columns.
        row = {"\nframe": (frame, "")}
        if any(each["scenes"] != summary["data"]["scenes"] for each in cells.values()):
            row["\nscenes"] = str(cell["scenes"]), ""
        row[f"{'model' if is_model else 'free flight'}\nm / deg"] = _errors(cell)
        row["MAE\ndeg"] = _numbers("{:.2f}", (cell, "rotation_mae_deg"))
        if is_model:
            row["free flight\nm / deg"] = _errors(baseline)
        if published := summary["published"].get(stride):
            row["published\nm / deg"] = _errors(published[frame], digits=3) if frame in published else ("", "")
        depths = _numbers("{:.1f} ({:.1f})", (cell, "penetration_depth"), (truth, "penetration_depth"), factor=1000)
        row["penetration\nmm (truth)"] = depths if depths[0] else ("no faces", "")

        for header in () if table.columns else row:
            table.add_column(header, justify="right", overflow="fold")
        means, margins = zip(*row.values(), strict=True)
        table.add_row(*means)
        if any(margins):
            table.add_row(*margins, style="dim")
    return table


def _errors(cell: Cell, digits: int = 4) -> tuple[str, str]:
    return _numbers(f"{{:.{digits}f}} /{{:6.2f}}", (cell, "position_rmse"), (cell, "rotation_rmse_deg"))


def _numbers(form: str, *sources: tuple[Cell, str], factor: float = 1) -> tuple[str, str]:
    """The means of these cells' metrics, and the margins of their intervals. Each is empty unless all have one."""
    means = [factor * mean for cell, metric in sources if (mean := cell[metric]) is not None]
    highs = [factor * high for cell, metric in sources if (high := cell.get(f"{metric}_ci95_high")) is not None]
    if len(highs) < len(sources):
        return form.format(*means) if len(means) == len(sources) else "", ""
    return form.format(*means), "±" + form.format(*(high - mean for high, mean in zip(highs, means, strict=True)))


class Block(NamedTuple):
    """The part of a comparison that has one set of scenes, one warm-up and one stride."""

    title: str
    stride: int
    reports: dict[str, Report]  # by name
    frames: list[int]  # those that are scored
    shown: list[int]  # those of them that a table has room for. With none, it shows imported recordings' scores.

    @property
    def first(self) -> Report:
        return next(iter(self.reports.values()))

    @property
    def with_pybullet(self) -> Report | None:
        """One that has scored PyBullet, which is the same in all."""
        return next((each for each in self.reports.values() if "pybullet" in each.scores.get(self.stride, ())), None)

    def headings(self) -> list[list[str]]:
        """The stride and the frames, and how many scenes reach each frame unless all do."""
        if not self.shown:
            return [[f"Stride {self.stride}", *_SCORE_HEADINGS]]
        rows = [[f"Stride {self.stride}", *(f"frame {frame}" for frame in self.shown)]]
        counts = [max(each.scored[self.stride].get(f, 0) for each in self.reports.values()) for f in self.shown]
        if set(counts) != {self.first.num_scenes}:
            rows.append(["scenes", *map(str, counts)])
        return rows

    def sections(self) -> Iterator[tuple[str, list[list[str]]]]:
        """For each metric that was measured: its heading, and a row for each report."""
        if not self.shown:
            rows = [[name, *_score_row(each.scores[self.stride]["model"])] for name, each in self.reports.items()]
            if engine := self.with_pybullet:
                rows.append(["PyBullet", *_score_row(engine.scores[self.stride]["pybullet"])])
            yield _SCORES, rows
            return
        for metric, (heading, factor, digits) in _COMPARED.items():
            curves = {name: report.curves[self.stride][metric] for name, report in self.reports.items()}
            rows = [[name, *(_mean(curve.at(f), factor, digits) for f in self.shown)] for name, curve in curves.items()]
            if any(any(row[1:]) for row in rows):
                yield heading, rows


def _mean(point: Cell, factor: float, digits: int) -> str:
    mean, high = point["mean"], point["ci95_high"]
    if mean is None:
        return ""
    return f"{factor * mean:.{digits}f}" + ("" if high is None else f"±{factor * (high - mean):.{digits}f}")


def _by_title(blocks: Sequence[Block]) -> Iterator[tuple[str, Iterator[Block]]]:
    return itertools.groupby(
        (block for block in blocks if block.shown or block.first.scores), lambda block: block.title
    )


def _width(blocks: Sequence[Block]) -> int:
    return max(len(block.headings()[0]) for _, own in _by_title(blocks) for block in own)


def comparison_table(blocks: Sequence[Block]) -> Group:
    parts: list[RenderableType] = []
    for title, own in _by_title(blocks):
        table = Table(box=None, pad_edge=False, show_header=False, padding=(0, 1, 0, 0))
        table.add_column(overflow="fold")
        for _ in range(_width(blocks) - 1):
            table.add_column(justify="right", overflow="fold")
        for block in own:
            table.add_row()
            for row in block.headings():
                table.add_row(*row, style="bold")
            for heading, rows in block.sections():
                table.add_row(heading, style="italic")
                for name, *cells in rows:
                    table.add_row(Text(f"  {printable(name)}"), *cells)
        parts += [Text(printable(f"Data: {title}"), style="bold"), table, Text()]
    return Group(*parts, Text(_MEANS))


def latex_table(blocks: Sequence[Block]) -> str:
    """A `tabular` to `\\input`, which needs only booktabs."""
    width = _width(blocks)

    def line(cells: Sequence[str]) -> str:
        return " & ".join([*map(escape, cells), *[""] * (width - len(cells))]) + r" \\"

    lines = [
        rf"% Needs \usepackage{{booktabs}}. {_MEANS.replace('±', '+-')}",
        r"{\small\setlength{\tabcolsep}{4pt}%",
        rf"\begin{{tabular}}{{l{'r' * (width - 1)}}}",
    ]
    for title, own in _by_title(blocks):
        # A paragraph, since a long title on one line would stretch the table.
        paragraph = rf"p{{{0.2 + 0.16 * (width - 1):.2f}\linewidth}}"
        lines += [r"\toprule", rf"\multicolumn{{{width}}}{{{paragraph}}}{{\raggedright {escape(title)}}} \\"]
        for block in own:
            lines += [r"\midrule", *map(line, block.headings()), r"\midrule"]
            for heading, rows in block.sections():
                lines.append(rf"\multicolumn{{{width}}}{{l}}{{\emph{{{heading}}}}} \\")
                lines += [rf"\quad {line(row)}" for row in rows]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}}", ""])
