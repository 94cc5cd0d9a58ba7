"""Plots of error against time, as PNG and PDF: one report's strides together, or several reports together."""

import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.patheffects import Normal
from matplotlib.text import Text
from matplotlib.ticker import MaxNLocator, NullLocator

from rigidformer_jax.evaluation.curves import Curve, Curves
from rigidformer_jax.evaluation.formats import Summary
from rigidformer_jax.evaluation.tables import Block, headline
from rigidformer_jax.terminal import printable

_PANELS = {
    "position_rmse": "Position RMSE (m, log scale)",
    "rotation_rmse_deg": "Rotation RMSE (degrees)",
    "penetration_depth": "Penetration depth (m)",
}
_IMPORTED_PANELS = {
    "position_percent": "Position error (% of size, log scale)",
    "rotation_mae_deg": "Rotation error (degrees)",
    "penetration_depth": _PANELS["penetration_depth"],
}
# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000")
_MARKERS = "os^vP"
_GREY = "0.3"
_MILLIMETRE = 1e-3
_PYBULLET: dict[str, Any] = {"color": "black", "linestyle": "-.", "linewidth": 1.0}
_WIDTH = 9  # inches
_STYLE = {
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.titley": 1.0,
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "lines.linewidth": 1.3,
    "lines.markersize": 3,
    "text.parse_math": False,  # Users' names are plain text.
    "text.usetex": False,
}


class _Series(NamedTuple):
    number: int  # chooses the colour and the marker
    curves: Mapping[str, Curve]
    scored: Sequence[int]


@matplotlib.rc_context(_STYLE)
def write_report_plot(curves: Curves, summary: Summary, stem: Path) -> None:
    # A bare Figure needs no display, and leaves pyplot's global state alone.
    figure = Figure(figsize=(_WIDTH, 3.6))
    figure.subplots_adjust(left=0.06, right=0.985, bottom=0.26, top=0.8, wspace=0.22)
    panels = _panels(figure, list(curves.values()), is_imported="scores" in summary)
    is_model = summary["weights"]["sha256"] is not None
    series, keys = [], []
    for number, (stride, own) in enumerate(curves.items()):
        series.append(_Series(number, own, [int(frame) for frame in summary["metrics"][str(stride)]]))
        keys.append((f"stride {stride}", _key(number)))
        colour, published = _style(number)["color"], summary["published"].get(str(stride), {})
        for name in list(panels)[:2]:
            if is_model:
                baseline = own[f"free_flight_{name}"]
                panels[name].plot(baseline.frame, baseline.mean, "--", color=colour, linewidth=0.8)
            figures = [cell[name] for cell in published.values()]
            panels[name].plot(list(map(int, published)), figures, "D", color=colour, ms=4.5, mec="white", zorder=3)
        truth = own["truth_penetration_depth"]
        if "penetration_depth" in panels:
            panels["penetration_depth"].plot(truth.frame, truth.mean, "x:", color=_GREY, clip_on=False)
    if "pybullet" in summary:
        _draw_pybullet(panels, series[0].curves)
        keys.append(("PyBullet", Line2D([], [], **_PYBULLET)))
    _draw(panels, series, float(summary["data"]["frame_rate"]))

    if is_model:
        keys.append(("free flight", Line2D([], [], color=_GREY, linestyle="--", linewidth=0.8)))
    if summary["published"]:
        keys.append(("published", Line2D([], [], color=_GREY, linestyle="", marker="D")))
    if "penetration_depth" in panels:
        keys.append(("penetration in the truth", Line2D([], [], color=_GREY, linestyle=":", marker="x")))
    _add_legend(figure, keys + _statistics_keys(series), "lower center", columns=4)
    figure.suptitle("\n".join(_plain(line, width=125, lines=1) for line in headline(summary)), fontsize=9)
    _save(figure, stem, dpi=160)


@matplotlib.rc_context(_STYLE)
def write_comparison_plot(blocks: Sequence[Block], names: Sequence[str], stem: Path) -> None:
    """A row of panels for each block. A name has one colour throughout."""
    keys = [(_plain(name, width=60), _key(number)) for number, name in enumerate(names)]
    rows = [
        [_Series(names.index(name), each.curves[block.stride], block.frames) for name, each in block.reports.items()]
        for block in blocks
    ]
    if any(block.with_pybullet for block in blocks):
        keys.append(("PyBullet", Line2D([], [], **_PYBULLET)))
    keys += _statistics_keys([series for row in rows for series in row])
    longest = max(len(line) for name, _ in keys for line in name.splitlines())
    columns = max(1, 110 // (longest + 6))
    legend_lines = sum(name.count("\n") + 1 for name, _ in keys) / columns
    figure = Figure(figsize=(_WIDTH, 2.45 * len(blocks) + 0.2 * legend_lines + 0.2), layout="constrained")
    parts = figure.subfigures(len(blocks), squeeze=False).flat
    for index, (part, block, row) in enumerate(zip(parts, blocks, rows, strict=True)):
        scenes = "" if index and block.title == blocks[index - 1].title else f": {block.title}"
        part.suptitle(_plain(f"Stride {block.stride}{scenes}", width=105), fontsize=9, fontweight="bold")
        panels = _panels(part, [each.curves for each in row], is_imported=bool(block.first.scores))
        if engine := block.with_pybullet:
            _draw_pybullet(panels, engine.curves[block.stride])
        _draw(panels, row, block.first.frame_rate)
    _add_legend(figure, keys, "outside lower center", columns=columns)
    _save(figure, stem, dpi=200)


def _panels(figure: FigureBase, curves: Sequence[Mapping[str, Curve]], *, is_imported: bool) -> dict[str, Axes]:
    """By metric: position, rotation, and penetration, which recordings that have none do without."""
    titles = dict(_IMPORTED_PANELS if is_imported else _PANELS)
    if is_imported and not any(each["penetration_depth"].mean.any() for each in curves):
        del titles["penetration_depth"]
    panels = dict(zip(titles, figure.subplots(1, len(titles)), strict=True))
    for name, axes in panels.items():
        axes.set_title(titles[name])
    return panels


def _draw_pybullet(panels: Mapping[str, Axes], curves: Mapping[str, Curve]) -> None:
    for name, axes in panels.items():
        if curve := curves.get(f"pybullet_{name}"):
            axes.plot(curve.frame, curve.mean, zorder=3, **_PYBULLET)


def _draw(panels: Mapping[str, Axes], series: Sequence[_Series], frame_rate: float) -> None:
    """The mean as a line, the quartiles as a band, and the interval as a bar at each scored frame."""
    last = max(each.scored[-1] for each in series)
    for name, axes in panels.items():
        for index, (number, curves, scored) in enumerate(series):
            curve, style = curves[name], _style(number)
            at = np.isin(curve.frame, scored)
            axes.fill_between(curve.frame, curve.q25, curve.q75, color=style["color"], alpha=_alpha(series), lw=0)
            axes.plot(curve.frame, curve.mean, markevery=at.tolist(), **style)
            # Side by side, so that no bar hides another.
            shifted = curve.frame[at] + last * min(0.006, 0.03 / len(series)) * (index - (len(series) - 1) / 2)
            axes.vlines(shifted, curve.ci95_low[at], curve.ci95_high[at], color=style["color"], linewidth=0.9)
        axes.set(xlabel=f"frame, at {frame_rate:g} Hz", xlim=(0, 1.03 * last))
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
        axes.grid(color="0.92")
    position, rotation, *penetration = panels.values()
    rotation.set_ylim(bottom=0)
    _make_logarithmic(position, least=0.1 if "position_percent" in panels else _MILLIMETRE)
    for axes in penetration:
        axes.set_ylim(0, max(_MILLIMETRE, axes.get_ylim()[1]))
        if not any(len(each.curves["penetration_depth"].frame) for each in series):
            axes.text(0.5, 0.5, "not measured: bodies have no faces", ha="center", transform=axes.transAxes)


def _make_logarithmic(axes: Axes, *, least: float) -> None:
    """Free flight falls through the floor, and on a linear scale its error would flatten every other curve."""
    top = max(least, 1.5 * axes.get_ylim()[1])
    axes.set_ylim(min(least, top / 1000), top)
    axes.set_yscale("log")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_locator(NullLocator())


def _style(number: int) -> dict[str, str]:
    return {"color": _COLOURS[number % len(_COLOURS)], "marker": _MARKERS[number % len(_MARKERS)]}


def _alpha(series: Sequence[_Series]) -> float:
    return min(0.14, 0.4 / len(series))


def _key(number: int) -> Artist:
    return Line2D([], [], **_style(number))


def _statistics_keys(series: Sequence[_Series]) -> list[tuple[str, Artist]]:
    if all(each.curves["position_rmse"].scenes.max(initial=0) < 2 for each in series):
        return []
    return [
        ("middle half of scenes", Patch(color=_GREY, alpha=0.2, linewidth=0)),
        ("95% interval of the mean", Line2D([], [], color=_GREY, linestyle="", marker="|", markersize=9)),
    ]


def _add_legend(figure: Figure, keys: Sequence[tuple[str, Artist]], place: str, *, columns: int) -> None:
    # The names are set afterwards, since a legend may drop one that starts with an underscore.
    legend = figure.legend([key for _, key in keys], ["-"] * len(keys), loc=place, ncols=columns)
    for text, (name, _) in zip(legend.get_texts(), keys, strict=True):
        text.set_text(name)


def _plain(text: str, *, width: int, lines: int | None = None) -> str:
    """Wrapped, and with what no configured font can draw spelt out, since one empty box looks like another."""
    fonts = [get_font(findfont(FontProperties(family=[family]))) for family in matplotlib.rcParams["font.family"]]
    drawn = (c if any(font.get_char_index(ord(c)) for font in fonts) else ascii(c)[1:-1] for c in printable(text))
    return textwrap.fill("".join(drawn), width, max_lines=lines, placeholder=" ...")


def _save(figure: Figure, stem: Path, *, dpi: int) -> None:
    figure.savefig(stem.with_suffix(".png"), dpi=dpi)
    # Letters become outlines. Publishers refuse the default Type 3 fonts, and embedding TrueType takes twice as long.
    for text in figure.findobj(Text):
        text.set_path_effects([Normal()])
    figure.savefig(stem.with_suffix(".pdf"), metadata={"CreationDate": None})
