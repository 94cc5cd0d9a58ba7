"""Finds the header of a CSV of poses, and tells from its names which column holds what."""

import collections
import csv
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from rigidformer_jax.errors import InputError


def _spellings(values: Mapping[str, float]) -> dict[str, float]:
    return {word + plural: value for words, value in values.items() for word in words.split() for plural in ("", "s")}


METRES = {"m": 1.0, "cm": 0.01, "mm": 0.001, "in": 0.0254, "inches": 0.0254, "ft": 0.3048} | _spellings(
    {"metre meter": 1.0, "centimetre centimeter": 0.01, "millimetre millimeter": 0.001, "inch": 0.0254}
)
SECONDS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "\N{GREEK SMALL LETTER MU}s": 1e-6, "ns": 1e-9} | _spellings(
    {"sec second": 1.0, "msec milli millisecond": 1e-3, "usec micro microsecond": 1e-6, "nsec nanosec nanosecond": 1e-9}
)
EXAMPLE = "time,x,y,z,qw,qx,qy,qz"

_DELIMITERS = ",;\t| "
_HEADER_LINES = 200  # within which the header must lie
# The words beside an axis. A `t` may also be a torque, and an `r` an angle, so the others go first.
_KINDS = {
    **dict.fromkeys(("p", "pos", "position", "trans", "translation", "loc", "location"), "p"),
    **dict.fromkeys(("q", "quat", "quaternion"), "q"),
    **dict.fromkeys(("r", "rot", "rotation", "o", "ori", "orient", "orientation"), "r"),
    "t": "t",
}
_KIND = f"(?P<kind>{'|'.join(_KINDS)})"
# In these, `_` stands between any two words.
_ROLES = [
    re.compile(f"(?:^|_){role}(?=_|$)")
    for role in (
        f"{_KIND}_?(?P<axis>[wxyz])",
        f"(?P<axis>[wxyz])_?{_KIND}$",
        "(?P<kind>q|quat|quaternion)_(?P<axis>[0-4])$",
        "(?P<axis>[wxyz])(?!.*_[wxyz]$)",
        "(?P<kind>header_stamp|time_?stamps?|stamp|times?|date_?time|elapsed|^ts?$|^frame$|^frame_(?:number|index)$)",
    )
]
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+|\d+")
_UNIT = re.compile(r"\s*[\[(]\s*([^\[\]()]*?)\s*[\])]$")
# What ROS and EuRoC put around the words that count.
_PATHS = re.compile(r"^field\.(transforms0\.)?|(?<![^\W_])(pose|transform)[./_]|(?<=^[pq]_)RS_(R_)?", re.IGNORECASE)
_BODY_COLUMNS = re.compile(r"child_frame_id|((rigid_?)?body|object|subject)(_?name|_?id)?|name|label|id")


class Column(NamedTuple):
    place: int
    title: str
    body: str
    kind: str  # a value of `_KINDS`, "" for a bare axis, or else "stamp", "time", "frame", "body" or "other"
    axis: str
    unit: str


class PoseColumns(NamedTuple):
    times: list[Column]  # The first one that advances counts.
    nanoseconds: Column | None  # to be added to ROS's whole seconds
    pose: list[Column]  # x, y, z, and the quaternion with w first


class Header(NamedTuple):
    delimiter: str
    lines: int  # before the first row of data
    columns: list[Column]
    up: str = "z"
    frame_rate: float | None = None  # of its frame numbers

    def rows(self, lines: Sequence[str]) -> Iterator[tuple[int, list[str]]]:
        """The line numbers and cells below it, but for comments and repeats of it."""
        repeats = set(lines[: self.lines])
        kept = [
            (number, " ".join(line.split()) if self.delimiter == " " else line)
            for number, line in enumerate(lines[self.lines :], self.lines + 1)
            if line not in repeats and not line.startswith(("#", "%"))
        ]
        reader = csv.reader((line for _, line in kept), delimiter=self.delimiter, skipinitialspace=True)
        for row in reader:
            yield kept[reader.line_num - 1][0], row

    def bodies(self) -> dict[str, bool]:
        """The names that columns have before or after an axis, and whether such a body has any of a quaternion."""
        found: dict[str, bool] = collections.defaultdict(bool)
        for column in self.columns:
            if column.axis:
                found[column.body] |= column.kind in ("q", "r") or (column.body, column.axis) == ("", "w")
        return dict(found)

    def pose_columns(self, body: str, order: str | None) -> PoseColumns:
        """`order` is that of a quaternion whose columns are numbered."""
        kinds: dict[str, dict[str, Column]] = collections.defaultdict(dict)
        for column in self.columns:
            if column.axis and column.body == body:
                first = kinds[column.kind].setdefault(column.axis, column)
                if first is not column:
                    raise InputError(
                        f"columns {first.place + 1} ({first.title!r}) and {column.place + 1} ({column.title!r}) "
                        f"seem to hold the same. Name them as in {EXAMPLE}, with each body's name in front."
                    )
        rotation = kinds["q"] or kinds["r"] or (kinds.pop("") if "w" in kinds[""] and len(kinds[""]) > 1 else {})
        position = kinds["p"] or (kinds[""] if "x" in kinds[""] else kinds["t"])
        if len(rotation) == 4 and all(map(str.isdigit, rotation)):
            if order is None:
                raise InputError(
                    f"the names {', '.join(column.title for column in rotation.values())} do not tell which is w. "
                    "Pass --quaternions wxyz or --quaternions xyzw."
                )
            rotation = dict(zip(order, (rotation[key] for key in sorted(rotation)), strict=True))
        if scalar := rotation.get("w") or rotation.get("0") or kinds[""].get("w"):
            rotation = rotation | {"w": scalar}
        pose = {axis: position.get(axis) for axis in "xyz"} | {f"q{axis}": rotation.get(axis) for axis in "wxyz"}
        if missing := [name for name, column in pose.items() if column is None]:
            angles = " Euler angles and matrices are not read: export quaternions." if "qw" in missing else ""
            raise InputError(f"its header has no column for {', '.join(missing)}, as in {EXAMPLE}.{angles}")
        return PoseColumns(*self._time_columns(body), [column for column in pose.values() if column])

    def _time_columns(self, body: str) -> tuple[list[Column], Column | None]:
        # ROS's stamp is the time of capture, and its other time that of arrival.
        times = [column for kind in ("stamp", "time") for column in self.columns if column.kind == kind]
        own = [column for name in dict.fromkeys((body, "")) for column in times if column.body == name]
        if not own and len(times) > 1:
            raise InputError(f"{times[0].title!r} or {times[1].title!r} could be its time. Name one of them `time`.")
        found = own or times or [column for column in self.columns if column.kind == "frame"]
        if not found:
            raise InputError(f"its header has no column for the time, as in {EXAMPLE}.")
        if len(found) > 1 and found[0].unit in ("sec", "secs") and found[1].unit in ("nsec", "nsecs", "nanosec"):
            return [found[0], *found[2:]], found[1]
        return found, None


def find_header(lines: Sequence[str]) -> Header:
    """The header is the line, split by the delimiter, in which most names are known."""
    best, score = Header(",", 0, []), 0.0
    for number, line in enumerate(lines[:_HEADER_LINES]):
        if re.fullmatch(r"[-+\d\s.,;|eE\"]*", line):
            continue
        for delimiter in filter(line.__contains__, _DELIMITERS):
            titles = _titles(line, delimiter)
            columns = [_column(place, title) for place, title in enumerate(titles)]
            known = {(column.kind, column.axis) for column in columns if column.kind != "other"}
            # Spaces also split a sentence about the columns, and names that have commas between them.
            if (own := len(known) - 0.5 * (delimiter == " ")) >= score:
                best, score = Header(delimiter, number + 1, columns), own
    if score < 2.5:
        raise InputError(f"it has no header that names its columns, such as {EXAMPLE}. Add one as its first line.")
    above = [_titles(line, best.delimiter) for line in lines[: best.lines - 1]]
    return _with_units(_as_vicon(_as_motive(_as_ros(best), above), above), lines)


def _titles(line: str, delimiter: str) -> list[str]:
    line = line.lstrip("#% ")
    if delimiter == " ":
        line = re.sub(r"\s+(?=[\[(])", "", line)
    return [
        title.strip() for title in next(csv.reader([line.rstrip(" ")], delimiter=delimiter, skipinitialspace=True), [])
    ]


def _column(place: int, title: str) -> Column:
    name, unit = _PATHS.sub("", title), ""
    if (found := _UNIT.search(name)) and not re.fullmatch(r"\d|[wxyz]", found[1]):
        name, unit = name[: found.start()], found[1].casefold()
    words = list(_WORD.finditer(name))
    if not unit and words and (last := words[-1][0].casefold()) in METRES | SECONDS:
        unit, words = last, words[:-1]
        words = words[:-1] if words and words[-1][0] == "in" else words
    text = "_".join(word[0].lower() for word in words)
    if _BODY_COLUMNS.fullmatch(text):
        return Column(place, title, "", "body", "", unit)
    if not words and unit in SECONDS:
        return Column(place, title, "", "time", "", unit)
    if not (role := next(filter(None, (pattern.search(text) for pattern in _ROLES)), None)):
        return Column(place, title, "", "other", "", unit)

    before, after = (
        len(part.strip("_").split("_")) if part else 0 for part in (text[: role.start()], text[role.end() :])
    )
    sides = words[:before], words[len(words) - after :]
    body = "_".join(name[side[0].start() : side[-1].end()] for side in sides if side)
    kind, axis = role.groupdict().get("kind", ""), role.groupdict().get("axis", "")
    if axis:
        return Column(place, title, body, _KINDS.get(kind, ""), axis, unit)
    kind = "stamp" if kind == "header_stamp" else "frame" if kind.startswith("frame") else "time"
    return Column(place, title, body, kind, "", unit)


def _as_ros(header: Header) -> Header:
    """`rostopic echo -p` writes times in nanoseconds."""
    if not any(column.title.startswith("field.") for column in header.columns):
        return header
    columns = [own._replace(unit=own.unit or "ns") if own.kind in ("stamp", "time") else own for own in header.columns]
    return header._replace(columns=columns)


def _as_motive(header: Header, above: list[list[str]]) -> Header:
    """OptiTrack's Motive writes its settings, and then rows for each column's type, name, ID and quantity."""
    settings = next((dict(itertools.pairwise(row)) for row in above if row[:1] == ["Format Version"]), None)
    if settings is None:
        return header
    rows = [row for row in above if any(row)]
    types = next((index for index, row in enumerate(rows[:-2]) if "Rigid Body" in row), None)
    if types is None:
        raise InputError("this export of Motive has no rigid bodies. Export them, with quaternions.")
    unit, columns = settings.get("Length Units", "").casefold(), header.columns[:2]
    described = zip(header.columns, rows[types], rows[types + 1], rows[-1], strict=False)
    for column, kind, name, quantity in described:
        if kind == "Rigid Body" and quantity in ("Position", "Rotation"):
            columns.append(column._replace(body=name, kind=_KINDS[quantity.lower()], unit=unit))
    others = (column._replace(kind="other", axis="") for column in header.columns)
    kept = {column.place: column for column in (*others, *columns)}
    return header._replace(columns=list(kept.values()), up="y")


def _as_vicon(header: Header, above: list[list[str]]) -> Header:
    """Vicon writes the frame rate, and then each object's name above its first column."""
    if [column.title for column in header.columns[:2]] != ["Frame", "Sub Frame"] or len(above) < 2:
        return header
    names, name, columns = dict(enumerate(above[-1])), "", []
    for column in header.columns:
        name = names.get(column.place, "").rpartition(":")[2] or name
        columns.append(column._replace(body=name))
    rate = re.fullmatch(r"\d+(\.\d*)?", "".join(above[-2]).replace(",", "."))
    return header._replace(columns=columns, frame_rate=float(rate[0]) if rate else None)


def _with_units(header: Header, lines: Sequence[str]) -> Header:
    """Units may have a row of their own, under the names."""
    below = _titles(lines[header.lines], header.delimiter) if header.lines < len(lines) else []
    units = {place: cell.strip("[]()").casefold() for place, cell in enumerate(below)}
    if not any(units.get(column.place) in METRES for column in header.columns if column.axis):
        return header
    columns = [column._replace(unit=units.get(column.place) or column.unit) for column in header.columns]
    return header._replace(columns=columns, lines=header.lines + 1)
