"""A summary as tables for the terminal."""

from collections.abc import Mapping

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from rigidformer_jax.evaluation.summary import Summary
from rigidformer_jax.terminal import printable

_KEY = (
    "Errors are position RMSE / rotation RMSE, and MAE is the rotation's. Penetration is that of each scene's deepest "
    "pair of bodies. All are means over scenes."
)


def headline(summary: Summary) -> list[str]:
    """What was scored, and on what."""
    data = summary["data"]
    scenes = f"{data['scenes']} {data['split']} scene{'s' * (data['scenes'] != 1)}"
    return [
        printable(f"Weights: {summary['weights']['source']}"),
        printable(f"Data: {data['name']}, {scenes} ({data['scope']})"),
    ]


def render(summary: Summary) -> Group:
    # `Text` keeps rich from reading brackets in users' names as markup.
    parts: list[RenderableType] = [Text(line, style="bold") for line in headline(summary)]
    for stride in summary["metrics"]:
        parts += [Text(f"\nStride {stride}", style="bold"), _table(summary, stride)]
    return Group(*parts, Text(), *(Text(printable(note)) for note in (_KEY, *summary["notes"])))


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


def _errors(cell: Mapping[str, float], digits: int = 4) -> str:
    return f"{cell['position_rmse']:.{digits}f} /{cell['rotation_rmse_deg']:6.2f}"


def _depths(predicted: Mapping[str, float | None], truth: Mapping[str, float | None]) -> str:
    own, true = predicted["penetration_depth"], truth["penetration_depth"]
    return "no faces" if own is None or true is None else f"{1000 * own:.1f} ({1000 * true:.1f})"
