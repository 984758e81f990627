"""Road networks in the TNTP format."""

import re
from pathlib import Path

import numpy as np

from ..model.labelled import LabelledMDP
from ..model.names import listed, name_key, quoted
from .routes import route_model
from .table import Table
from .text import read_lines

# The format fixes the order of the columns. The names that files give them vary.
_ATTRIBUTES = ("capacity", "length", "free_flow_time", "b", "power", "speed", "toll", "link_type")
_LINK_COLUMNS = ("init_node", "term_node", *_ATTRIBUTES)

_Rows = list[tuple[int, list[str]]]


def read_tntp(
    path: str | Path,
    *,
    goal: int | str | None = None,
    cost: str | None = "free_flow_time",
    nodes: str | Path | None = None,
) -> LabelledMDP:
    """Read a `_net.tntp` file: each link is an action that pays minus its `cost` column.

    States are node numbers, and an action is named after the node it leads to. Every column is a
    feature, beside `link_constant`, which is 1; with `cost=None` they make the whole reward.
    Routes to a goal do not pass through zones, the nodes below `<FIRST THRU NODE>`. Coordinates
    come from `nodes`, by default the `_node.tntp` file beside this one, if there is one.
    """
    metadata, rows = _read_rows(path)
    if not rows:
        raise ValueError(f"{path} has no links")
    width = min(max(len(rows[0][1]), 5), len(_LINK_COLUMNS))
    table = _as_table(path, rows, _LINK_COLUMNS[:width])
    if (n_links := metadata.get("numberoflinks", len(rows))) != len(rows):
        raise ValueError(f"{path}: {len(rows)} links, but <NUMBER OF LINKS> is {n_links}")
    tail, head = (_node_numbers(table, column) for column in _LINK_COLUMNS[:2])
    numbers, ends = np.unique([tail, head], return_inverse=True)
    attributes = {name: _finite(table, name) for name in _LINK_COLUMNS[2:width]}
    if cost is not None and cost not in attributes:
        raise ValueError(f"cost: {quoted(cost)} is not one of {listed(attributes)}")

    beside = Path(path).with_name(re.sub(r"_net(?=\.)", "_node", Path(path).name, flags=re.I))
    if nodes is None and beside != Path(path) and beside.is_file():
        nodes = beside
    tail, head = ends.reshape(2, -1)
    model = route_model(
        numbers,
        tail,
        head,
        attributes,
        np.zeros(len(rows)) if cost is None else attributes[cost],
        through=numbers >= metadata.get("firstthrunode", 0),
        position=None if nodes is None else _read_positions(nodes, numbers),
    )
    return model if goal is None else model.with_goal(goal)


def _read_rows(path: str | Path) -> tuple[dict[str, int], _Rows]:
    """The whole-number metadata, and the cells of each data line with the line's number."""
    metadata: dict[str, int] = {}
    rows: _Rows = []
    for number, line in enumerate(read_lines(path), 1):
        line = line.partition("~")[0].strip()
        if tag := re.match(r"<(.*?)>\s*(\d*)", line):
            rows.clear()  # Whatever came before the metadata was a title.
            if tag[2]:
                metadata[name_key(tag[1])] = int(tag[2])
        elif cells := line.replace(";", " ").split():
            rows.append((number, cells))
    return metadata, rows


def _as_table(path: str | Path, rows: _Rows, names: tuple[str, ...]) -> Table:
    expected = max(len(names), len(rows[0][1]))
    for number, row in rows:
        if len(row) != expected:
            raise ValueError(f"{path}, row {number}: {len(row)} cells, not {expected}")
    cells = np.array([row for _, row in rows], dtype=object)
    columns = dict(zip(names, cells.T, strict=False))
    numbers = np.array([number for number, _ in rows])
    return Table(str(path), columns, {name: name for name in names}, [], numbers, is_text=True)


def _finite(table: Table, column: str) -> np.ndarray:
    values = table.numbers(column)
    table.require(np.isfinite(values), column, "is not finite")
    return values


def _node_numbers(table: Table, column: str) -> np.ndarray:
    values = table.numbers(column)
    whole = (values >= 0) & (values < 2**53) & (values == np.floor(values))
    table.require(whole, column, "is not a node's number")
    return values.astype(np.int64)


def _read_positions(path: str | Path, numbers: np.ndarray) -> np.ndarray:
    _, rows = _read_rows(path)
    first = next((i for i, (_, cells) in enumerate(rows) if cells[0].isdecimal()), None)
    if first is None:
        raise ValueError(f"{path} has no nodes")
    table = _as_table(path, rows[first:], ("node", "x", "y"))
    row_of = {node: row for row, node in enumerate(_node_numbers(table, "node"))}
    if missing := [node for node in numbers if node not in row_of]:
        raise ValueError(f"{path} has no row for node {listed(missing)}")
    position = np.stack([_finite(table, "x"), _finite(table, "y")], axis=1)
    return position[[row_of[node] for node in numbers]]
