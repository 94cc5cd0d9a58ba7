"""A report for people to read: tables for the terminal, and the plot of error against time."""

import textwrap
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, NullLocator
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from rigidformer_jax.evaluation.scores import Scores, mean_over_scenes
from rigidformer_jax.evaluation.summary import Cell, Summary
from rigidformer_jax.terminal import printable

_LEGEND = (
    "Errors are position RMSE / rotation RMSE, and MAE is the rotation's. Penetration is that of each scene's deepest "
    "pair of bodies. All are means over scenes."
)
_PANELS = {
    "position_rmse": "Position RMSE (m, log scale)",
    "rotation_rmse_deg": "Rotation RMSE (degrees)",
    "penetration_depth": "Penetration depth (m)",
}
# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00")
_GREY = "0.3"
_MILLIMETRE = 1e-3


def headline(summary: Summary) -> list[str]:
    """What was scored, and on what."""
    data = summary["data"]
    scenes = f"{data['scenes']} {data['split']} scene{'s' * (data['scenes'] != 1)}"
    return [
        printable(f"Weights: {summary['weights']['source']}"),
        printable(f"Data: {data['name']}, {scenes} ({data['scope']})"),
    ]


def tables(summary: Summary) -> Group:
    # `Text` keeps rich from reading brackets in users' names as markup.
    parts: list[RenderableType] = [Text(line, style="bold") for line in headline(summary)]
    for stride in summary["metrics"]:
        parts += [Text(f"\nStride {stride}", style="bold"), _table(summary, stride)]
    return Group(*parts, Text(), *(Text(printable(note)) for note in (_LEGEND, *summary["notes"])))


def _table(summary: Summary, stride: str) -> Table:
    cells, is_model = summary["metrics"][stride], summary["weights"]["sha256"] is not None
    name = "model" if is_model else "free flight"
    columns = {"\nframe": list(cells)}
    if any(cell["scenes"] != summary["data"]["scenes"] for cell in cells.values()):
        columns["\nscenes"] = [str(cell["scenes"]) for cell in cells.values()]
    columns[f"{name}\nm / deg"] = [_errors(cell) for cell in cells.values()]
    columns["MAE\ndeg"] = [f"{cell['rotation_mae_deg']:.2f}" for cell in cells.values()]
    if is_model:
        columns["free flight\nm / deg"] = [_errors(cell) for cell in summary["free_flight"][stride].values()]
    if published := summary["published"].get(stride):
        columns["published\nm / deg"] = [_errors(published[f], digits=3) if f in published else "" for f in cells]
    truth = summary["truth"][stride]
    columns["penetration\nmm (truth)"] = [_depths(cells[frame], truth[frame]) for frame in cells]

    table = Table(box=None, pad_edge=False)
    for header in columns:
        table.add_column(header, justify="right", overflow="fold")
    for row in zip(*columns.values(), strict=True):
        table.add_row(*row)
    return table


def _errors(cell: Cell, digits: int = 4) -> str:
    return f"{cell['position_rmse']:.{digits}f} /{cell['rotation_rmse_deg']:6.2f}"


def _depths(predicted: Cell, truth: Cell) -> str:
    own, true = predicted["penetration_depth"], truth["penetration_depth"]
    return "no faces" if own is None or true is None else f"{1000 * own:.1f} ({1000 * true:.1f})"


def write_plot(results: Sequence[Scores], summary: Summary, path: Path) -> None:
    # A bare Figure needs no display, and leaves pyplot's global state alone.
    figure = Figure(figsize=(12, 4.6))
    figure.subplots_adjust(left=0.05, right=0.985, bottom=0.2, top=0.79, wspace=0.2)
    panels = dict(zip(_PANELS, figure.subplots(1, len(_PANELS)), strict=True))
    is_model = summary["weights"]["sha256"] is not None
    handles = []
    for index, scores in enumerate(results):
        colour = _COLOURS[index % len(_COLOURS)]
        handles.append(Line2D([], [], color=colour, label=f"stride {scores.case.stride}"))
        _draw(panels, scores, summary, colour, with_baseline=is_model)
    if is_model:
        handles.append(Line2D([], [], color=_GREY, linestyle="--", linewidth=1, label="free flight"))
    if summary["published"]:
        handles.append(Line2D([], [], color=_GREY, linestyle="", marker="D", markersize=4, label="published"))
    handles.append(Line2D([], [], color=_GREY, linestyle=":", marker="x", label="penetration in the truth"))

    for name, axes in panels.items():
        axes.set_title(_PANELS[name], fontsize=11, y=1.0)
        axes.set_xlabel(f"frame, at {summary['data']['frame_rate']:g} Hz")
        axes.set_xlim(0, 1.02 * max(scores.case.scored_frames[-1] for scores in results))
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="0.92")
    panels["rotation_rmse_deg"].set_ylim(bottom=0)
    panels["penetration_depth"].set_ylim(0, max(_MILLIMETRE, panels["penetration_depth"].get_ylim()[1]))
    _make_logarithmic(panels["position_rmse"])
    if all(np.isnan(scores.truth["penetration_depth"]).all() for scores in results):
        axes = panels["penetration_depth"]
        axes.text(0.5, 0.5, "not measured: bodies have no faces", ha="center", transform=axes.transAxes)
    figure.legend(handles=handles, loc="lower center", ncols=min(len(handles), 8), frameon=False)
    title = "\n".join(textwrap.shorten(line, 140, placeholder=" ...") for line in headline(summary))
    figure.suptitle(title, fontsize=11, parse_math=False)
    figure.savefig(path, dpi=120)


def _make_logarithmic(axes: Axes) -> None:
    """Free flight falls through the floor, and on a linear scale its error would flatten every other curve."""
    top = max(_MILLIMETRE, 1.5 * axes.get_ylim()[1])
    axes.set_ylim(min(_MILLIMETRE, top / 1000), top)
    axes.set_yscale("log")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_locator(NullLocator())


def _draw(panels: dict[str, Axes], scores: Scores, summary: Summary, colour: str, *, with_baseline: bool) -> None:
    case = scores.case
    # A curve starts at the last given frame, where its error is zero.
    steps = np.arange(case.warmup - 1, case.num_steps)
    published = summary["published"].get(str(case.stride), {})
    for name in ("position_rmse", "rotation_rmse_deg"):
        axes, frames = panels[name], steps * case.stride
        axes.plot(frames, mean_over_scenes(scores.model[name][steps]), color=colour)
        if with_baseline:
            axes.plot(frames, mean_over_scenes(scores.free_flight[name][steps]), "--", color=colour, linewidth=1)
        figures = [cell[name] for cell in published.values()]
        axes.plot([int(frame) for frame in published], figures, "D", color=colour, markersize=5, mec="white")

    name, frames = "penetration_depth", np.array(case.scored_frames)
    for values, style, shade in ((scores.model, "o-", colour), (scores.truth, "x:", _GREY)):
        depths = mean_over_scenes(values[name][frames // case.stride])
        panels[name].plot(frames, depths, style, color=shade, markersize=4, clip_on=False)
