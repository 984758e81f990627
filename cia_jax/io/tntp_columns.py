"""Split the rows of a TNTP network or node file into columns, and name them by its header."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..model.names import canonical, listed, name_key
from .table import Table
from .tntp_text import TntpText, words

_UNIT = r" *[(\[].*?[)\]]"


class Columns(NamedTuple):
    """The format's columns in their standard order, each with the other titles that files give it.

    The first `n_required` are in every file.
    """

    titles: Mapping[str, str]
    n_required: int


LINKS = Columns(
    {
        "init_node": "init, tail, tail node, from, from node, a node, start node",
        "term_node": "term, head, head node, to, to node, b node, end node",
        "capacity": "cap, total capacity",
        "length": "len, distance",
        "free_flow_time": "fftt, fft, ff time, free flow travel time, travel time, time",
        "b": "alpha",
        "power": "beta",
        "speed": "speed limit, ff speed, free flow speed",
        "toll": "tolls",
        "link_type": "type",
    },
    n_required=2,
)
NODES = Columns(
    {"node": "node id, id", "x": "x coord, lon, longitude", "y": "y coord, lat, latitude"},
    n_required=3,
)


def as_table(path: str | Path, text: TntpText, columns: Columns) -> Table:
    """The rows under the header's names, or under the standard ones if there is no header."""
    standard, required = list(columns.titles), columns.n_required
    lines = [line for _, line in text.rows]
    headers = _headers(text.comments, columns)
    # Tabs can mark empty cells or only line cells up. The right reading gives every row one width.
    widths = [*map(len, headers), max(len(_by_tabs(line.rstrip("; \t"))) for line in lines)]
    fitting = (width for width in widths if all(_cells(line, width) for line in lines))
    width = max(next(fitting, len(words(lines[0]))), required)
    names = next(
        (names for names in headers if len(names) == width), headers[-1] if headers else []
    )

    cells = [_cells(line, width) for line in lines]
    for (number, line), row in zip(text.rows, cells, strict=True):
        if not row:
            raise ValueError(f"{path}, row {number}: {len(words(line))} cells, not {width}")
    if len(names) != width or not set(standard[:required]) <= set(names):
        # Position can stand in for a partial header only if the header agrees with it.
        rest = list(enumerate(names))[required:]
        if any(name in standard and standard.index(name) != i for i, name in rest):
            raise ValueError(
                f"{path}, row {text.rows[0][0]}: the header {listed(names, 12)} does not fit these "
                f"{width} cells; give each column one name, with {listed(standard[:required])}"
            )
        names = standard[:required] + names[required:]
        names = standard if names == standard[: len(names)] else names
    if twice := [name for i, name in enumerate(names) if name and name in names[:i]]:
        raise ValueError(f"{path}: two columns are named {listed(twice[:1])}")
    by_name = dict(zip(names, np.array(cells, dtype=object).T, strict=False))
    by_name.pop("", None)  # A title with no letter or digit, such as a stray mark.
    rows = np.array([number for number, _ in text.rows])
    return Table(str(path), by_name, {name: name for name in by_name}, [], rows, is_text=True)


def _headers(comments: list[str], columns: Columns) -> list[list[str]]:
    """The last comment that is a header, as names: split at tabs, and split between words."""
    standard = list(columns.titles)
    spellings = {
        title: name
        for name, others in columns.titles.items()
        for title in (name.replace("_", " "), *others.split(", "))
    }
    known = {name_key(title): name for title, name in spellings.items()}
    phrases = "|".join(sorted([*spellings, "critical speed"], key=len, reverse=True))
    title = re.compile(rf"(?:(?:{phrases})(?![^\s(\[])|[^\s(\[]+)(?:{_UNIT})?")

    def named(titles: list[str]) -> list[str]:
        bare = [re.sub(_UNIT, "", title) for title in titles]
        names = [known.get(name_key(title), title) for title in bare]
        # Only its own words tell `length (km)` from `length (miles)`.
        names = [t if names.count(n) > 1 else n for n, t in zip(names, titles, strict=True)]
        return ["_".join(re.findall(r"\w+", name)) for name in names]

    for comment in reversed(comments):
        line = re.sub("[;~]", " ", canonical(comment).casefold()).strip()
        names = named(title.findall(line))
        n_known = len(set(names) & set(standard))
        if names[:2] == standard[:2] or n_known > max(2, len(names) / 2):
            return [named(re.split(r"\s*\t\s*", line)), names] if "\t" in line else [names]
    return []


def _by_tabs(line: str) -> list[str]:
    """The cells of a line, with an empty one wherever two tabs have nothing between them."""
    line = re.sub(r"\t? *;\s*$", "", line).lstrip()
    return [cell for part in line.split("\t") for cell in words(part) or [""]]


def _cells(line: str, width: int) -> list[str]:
    """The line as `width` cells, or none if it cannot be read so."""
    if len(cells := words(line)) == width:
        return cells
    cells = _by_tabs(line)
    return cells[:width] if len(cells) >= width and not any(cells[width:]) else []
