"""Reads each body's timed poses from a CSV, in seconds and metres with z up, and without the frames that it lost."""

import csv
import datetime
import decimal
import json
import math
import operator
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from rigidformer_jax.data.importing.csv_header import METRES, SECONDS, Column, Header, PoseColumns, find_header
from rigidformer_jax.data.importing.readers import MIN_FRAMES, QUATERNION_TOLERANCE
from rigidformer_jax.data.importing.resampling import Samples
from rigidformer_jax.errors import InputError, naming
from rigidformer_jax.geometry.quaternions import product, rotate

_MISSING = {"", "-", "--", "?", "na", "n/a", "#n/a", "null", "none", "nat", "-nan(ind)"}
_Y_UP = np.sqrt([0.5, 0.5, 0, 0])  # the rotation that takes y to z
_EPOCH = (0.9e9, 4e9)  # s: the years 1998 to 2096
_LONGEST_STEP = 0.5  # s, of times that state no unit
_FASTEST = 50.0  # m/s, of positions that state no unit
_MOVING = 0.1  # m/s: more than a tracker's noise makes of a body at rest


class Conventions(NamedTuple):
    """What the user says of a file. The header's own units go first."""

    length_unit: str | None = None
    time_unit: str | None = None
    up: str | None = None
    quaternions: str | None = None  # their order, if their columns are numbered
    frame_rate: float | None = None  # of a file that has only frame numbers


def read_poses(
    path: Path, conventions: Conventions, *, wanted: Collection[str] = (), unwanted: Collection[str] = ()
) -> dict[str, Samples]:
    """By the bodies' names, where "" stands for a file's only body. Positions alone are no body, unless `wanted`."""
    content = path.read_bytes()
    lines = content.decode(json.detect_encoding(content), errors="replace").splitlines()
    try:
        header = find_header(lines)
        bodies = header.bodies()
        names = [name for name in bodies if bodies[name] or name in wanted] or [next(iter(bodies), "")]
        layouts = {}
        for name in (name for name in names if name not in unwanted):
            with naming(name and f"body {name!r}"):
                layouts[name] = header.pose_columns(name, conventions.quaternions)
        table = _Table(lines, header, layouts.values())
    except csv.Error as error:
        raise InputError(f"not a CSV file ({error}).") from None

    poses = {}
    for prefix, layout in layouts.items():
        times, values = table.times(layout, conventions), np.stack([*map(table.numbers, layout.pose)], axis=1)
        if (is_empty := np.isnan(values).all(axis=0)).any():
            whose = f' of body {prefix!r}. Leave that out with "{prefix}": null under `bodies`' if prefix else ""
            raise InputError(f"no row has a number in the column {layout.pose[is_empty.argmax()].title!r}{whose}.")
        units = [_factor(column, METRES, conventions.length_unit) for column in layout.pose[:3]]
        values[:, :3] *= [unit or 1 for unit in units]
        for name, rows in (table.rows_by_body() if len(names) == 1 else {}).items() or [(prefix, slice(None))]:
            if name not in unwanted:
                with naming(name and f"body {name!r}"):
                    samples = _seen(Samples(times[rows], values[rows, :3], values[rows, 3:], table.lines[rows]))
                    if not all(units):
                        _check_speed(samples)
                poses[name] = _upright(samples) if (conventions.up or header.up) == "y" else samples
    if not poses:
        raise InputError("all of its bodies are left out.")
    return poses


class _Table:
    """The cells of the columns that are needed, and each row's line."""

    def __init__(self, lines: Sequence[str], header: Header, layouts: Collection[PoseColumns]) -> None:
        self._header = header
        self._origin: decimal.Decimal | None = None
        columns = [column for column in header.columns if column.kind in ("body", "stamp", "time", "frame")]
        poses = [column.place for layout in layouts for column in layout.pose]
        places = [*(column.place for column in columns), *poses]
        pick, width, rows, numbers = operator.itemgetter(0, *places), len(header.columns), [], []
        for number, row in header.rows(lines):
            if len(row) > width and any(map(str.strip, row[width:])):
                raise InputError(
                    f"line {number} has {len(row)} cells, but the header has {width}. "
                    "With decimal commas, separate the cells by semicolons."
                )
            if any(row):
                rows.append(pick(row + [""] * (width - len(row))))
                numbers.append(number)
        if not rows:
            raise InputError("it has a header, but no poses.")
        self.lines = np.array(numbers)
        self._cells = dict(zip((0, *places), zip(*rows, strict=True), strict=True))
        # Beside decimal points, a comma may as well separate thousands.
        self._has_points = any("." in "".join(self._cells[place]) for place in poses)

    def numbers(self, column: Column) -> Float[np.ndarray, " rows"]:
        """NaN where a cell is empty."""
        cells = self._cells[column.place]
        try:
            return np.array(cells, np.float64)
        except ValueError:
            return np.array([self._number(cell, row, column) for row, cell in enumerate(cells)], np.float64)

    def times(self, layout: PoseColumns, conventions: Conventions) -> Float[np.ndarray, " rows"]:
        """In seconds from the file's first. Decimals keep the digits of an epoch that a float would lose."""
        column = next((own for own in layout.times if len(set(self._cells[own.place])) > 1), layout.times[0])
        stamps = [self._number(cell, row, column) for row, cell in enumerate(self._cells[column.place])]
        if layout.nanoseconds and column is layout.times[0]:
            fractions = self.numbers(layout.nanoseconds) * 1e-9
            stamps = [whole + decimal.Decimal(part) for whole, part in zip(stamps, fractions, strict=True)]
        first = next((stamp for stamp in stamps if stamp.is_finite()), decimal.Decimal(0))
        times = np.array([stamp - first for stamp in stamps], np.float64)
        unit = self._time_unit(column, float(first), times, conventions)
        start = first * decimal.Decimal(str(unit))
        self._origin = start if self._origin is None else self._origin
        return times * unit + float(start - self._origin)

    def rows_by_body(self) -> dict[str, list[int]]:
        """If a column names the bodies. One that merely counts the rows does not."""
        found: list[dict[str, list[int]]] = []
        for column in self._header.columns:
            if column.kind == "body":
                rows: dict[str, list[int]] = {}
                for row, cell in enumerate(self._cells[column.place]):
                    rows.setdefault(cell.strip(), []).append(row)
                rows.pop("", None)
                if 2 * len(rows) <= len(self.lines):
                    found.append(rows)
        # Names say more than the numbers beside them.
        return max(found, key=lambda rows: (len(rows), not all(map(str.isdigit, rows))), default={})

    def _time_unit(self, column: Column, first: float, times: np.ndarray, conventions: Conventions) -> float:
        if column.kind == "frame":
            if not (rate := self._header.frame_rate or conventions.frame_rate):
                raise InputError("it has frame numbers, but no times. Give their rate with --frame-rate.")
            return 1 / rate
        if any(map(_is_date, self._cells[column.place][:10])):
            return 1.0
        if unit := _factor(column, SECONDS, conventions.time_unit):
            return unit
        steps = np.diff(np.unique(times[np.isfinite(times)]))
        step = float(np.median(steps)) if len(steps) else 0.0
        # The usual time, since a lost frame's may be 0.
        usual = first + float(np.nanmedian(times)) if len(steps) else first
        for unit in (1.0, 1e-3, 1e-6, 1e-9):
            if step * unit <= _LONGEST_STEP and (unit == 1 or _EPOCH[0] < usual * unit < _EPOCH[1]):
                return unit
        raise InputError(
            f"{column.title!r} advances by {step:g} from row to row, and states no unit. Write it in the header, "
            f'as in "{column.title} [ms]", or give "time_unit" in the setup file: s, ms, us or ns.'
        )

    def _number(self, cell: str, row: int, column: Column) -> decimal.Decimal:
        text = cell.strip().replace("\N{MINUS SIGN}", "-")
        try:
            if text.lower() in _MISSING:
                return decimal.Decimal(math.nan)
            if not column.axis and _is_date(text):
                moment = datetime.datetime.fromisoformat(text)
                return decimal.Decimal(f"{moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp():.6f}")
            number = decimal.Decimal(text if self._has_points else text.replace(",", "."))
            return number if number.is_finite() else decimal.Decimal(math.nan)
        except (decimal.InvalidOperation, ValueError):
            mixed = " Other cells have a decimal point." if "," in text and self._has_points else ""
            raise InputError(
                f"line {self.lines[row]}: {column.title!r} is {cell[:40]!r}, which is not a number.{mixed}"
            ) from None


def _is_date(text: str) -> bool:
    return text[4:5] == text[7:8] == "-"


def _factor(column: Column, units: dict[str, float], default: str | None) -> float | None:
    if column.unit and column.unit not in units:
        raise InputError(f"the unit of {column.title!r} is {column.unit!r}, and not one of {', '.join([*units][:5])}.")
    return units.get(column.unit or default or "")


def _seen(samples: Samples) -> Samples:
    """The rows in which the tracker saw the body, once each and in the order of time."""
    samples = samples.at(np.isfinite(samples.poses).all(axis=1) & samples.quaternions.any(axis=1))
    if (untimed := np.isnan(samples.times)).any():
        raise InputError(f"line {samples.lines[untimed][0]} has a pose, but no time.")
    lengths = np.linalg.norm(samples.quaternions, axis=1)
    if (wrong := np.abs(lengths - 1) > QUATERNION_TOLERANCE).any():
        raise InputError(f"line {samples.lines[wrong][0]}: its quaternion has length {lengths[wrong][0]:.3g}, not 1.")
    if len(samples.times) >= MIN_FRAMES:
        samples = _in_order(_on_one_side(samples))
        samples = samples.at(~_is_at_origin(samples))
        samples = samples.at(~_is_stale(samples))
        wxyz = samples.quaternions
        wxyz[1:] *= np.cumprod(np.where(np.sum(wxyz[1:] * wxyz[:-1], axis=1) < 0, -1, 1))[:, None]
    if len(samples.times) < MIN_FRAMES:
        raise InputError(f"only {len(samples.times)} rows have a whole pose, but at least {MIN_FRAMES} are needed.")
    return samples


def _on_one_side(samples: Samples) -> Samples:
    """q and -q are one rotation. Here the first number that is not 0 is positive."""
    wxyz = samples.quaternions
    leading = np.take_along_axis(wxyz, (wxyz != 0).argmax(axis=1)[:, None], axis=1)
    return samples._replace(quaternions=wxyz * np.sign(leading) + 0.0)


def _in_order(samples: Samples) -> Samples:
    ordered = samples.at(np.argsort(samples.times, kind="stable"))
    # Late rows fall into place. Two takes in one file would be shuffled into each other.
    if _steps(ordered).sum() > 1.5 * _steps(samples).sum():
        back = np.diff(samples.times).argmin()
        raise InputError(
            f"line {samples.lines[back + 1]}: the time goes back by {-np.diff(samples.times)[back]:.3g} s. "
            "Give each take a file of its own, or each body a name in a column `body`."
        )
    is_repeat = np.diff(ordered.times) == 0
    if (clash := is_repeat & np.diff(ordered.poses, axis=0).any(axis=1)).any():
        first, second = ordered.lines[clash.argmax() :][:2]
        raise InputError(
            f"lines {first} and {second} have the same time, but different poses. The times may have lost digits, as "
            "in a spreadsheet. If these are two bodies, name them in a column `body`."
        )
    return ordered.at(np.append(True, ~is_repeat))


def _steps(samples: Samples) -> Float[np.ndarray, " steps"]:
    return np.linalg.norm(np.diff(samples.positions, axis=0), axis=1)


def _is_at_origin(samples: Samples) -> Bool[np.ndarray, " rows"]:
    """Some trackers put a body that they have lost at (0, 0, 0). One that is really there does not leap to it."""
    is_zero: np.ndarray = np.count_nonzero(samples.positions, axis=1) == 0
    if not 0 < is_zero.sum() < len(is_zero) - 1:
        return np.zeros_like(is_zero)
    seen, is_edge = samples.at(~is_zero), np.diff(is_zero)
    leap = (_steps(samples) / np.diff(samples.times))[is_edge].max()
    return is_zero & (leap > 2 * (_steps(seen) / np.diff(seen.times)).max())


def _is_stale(samples: Samples) -> Bool[np.ndarray, " rows"]:
    """Others repeat its last pose. Unlike a body that stops, it then catches up in one step."""
    is_new = np.append(True, np.diff(samples.poses, axis=0).any(axis=1))
    fresh = samples.at(is_new)
    speeds = np.pad(_steps(fresh) / np.diff(fresh.times), (1, 2))
    before, across, after = speeds[:-2], speeds[1:-1], speeds[2:]
    goes_on = (np.minimum(before, after) > _MOVING) & (across > 0.75 * np.minimum(before, after))
    return ~is_new & goes_on[np.cumsum(is_new) - 1]


def _check_speed(samples: Samples) -> None:
    if (speed := np.quantile(_steps(samples) / np.diff(samples.times), 0.9)) > _FASTEST:
        raise InputError(
            f"read in metres, it moves at {speed:.0f} m/s. Write the positions' unit in the header, "
            'as in "x [mm]", or give "length_unit" in the setup file: m, cm or mm.'
        )


def _upright(samples: Samples) -> Samples:
    """Turns the world, and leaves the body's own axes as the tracker has them."""
    return samples._replace(positions=rotate(samples.positions, _Y_UP), quaternions=product(_Y_UP, samples.quaternions))
