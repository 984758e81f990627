"""Road networks in the TNTP format."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from ..model.labelled import LabelledMDP
from ..model.names import listed
from .routes import route_model
from .table import Table
from .tntp_columns import LINKS, NODES, as_table
from .tntp_text import TntpText, read_tntp_text

# The format makes a link's cost of these. Others, such as the capacity, can well be infinite.
_COSTS = ("free_flow_time", "length", "toll")


def read_tntp(
    path: str | Path,
    *,
    goal: int | str | None = None,
    cost: str | None = "free_flow_time",
    nodes: str | Path | None = None,
) -> LabelledMDP:
    """Read a `_net.tntp` file: each link is an action that pays minus its `cost` column.

    States are node numbers, and an action is named after the node it leads to. Every column of
    numbers is a feature, named by the file's header, beside `link_constant`, which is 1; with
    `cost=None` they make the whole reward. An infinite time, length, toll or `cost` closes a link.
    Routes to a goal do not pass through zones, the nodes below `<FIRST THRU NODE>`. Coordinates
    come from `nodes`, by default the `_node.tntp` file beside this one, if there is one.
    """
    text = read_tntp_text(path, "network")
    if not text.rows:
        raise ValueError(f"{path} has no links: rows of numbers with tabs or spaces between them")
    table = as_table(path, text, LINKS)
    if (n_links := _count(text, "numberoflinks", len(text.rows))) != len(text.rows):
        raise ValueError(f"{path}: {len(text.rows)} links, but <NUMBER OF LINKS> is {n_links}")
    tail, head = (_node_numbers(table, column) for column in ("init_node", "term_node"))
    numbers, ends = np.unique([tail, head], return_inverse=True)
    attributes, unusable, closed = _attributes(table, cost)

    beside = Path(path).with_name(re.sub(r"_net(?=\.)", "_node", Path(path).name, flags=re.I))
    if nodes is None and beside != Path(path) and beside.is_file():
        nodes = beside
    tail, head = ends.reshape(2, -1)
    model = route_model(
        numbers,
        tail,
        head,
        attributes,
        cost,
        closed=closed,
        unusable=unusable,
        through=numbers >= _count(text, "firstthrunode", 0),
        position=None if nodes is None else _read_positions(nodes, numbers),
    )
    return model if goal is None else model.with_goal(goal)


def _count(text: TntpText, key: str, default: int) -> int:
    digits = re.match(r"\d+", text.metadata.get(key, ""))
    return int(digits[0]) if digits else default


def _attributes(
    table: Table, cost: str | None
) -> tuple[dict[str, np.ndarray], dict[str, str], np.ndarray]:
    """The columns that are features, why each other one is not, and which links are closed."""
    names = [name for name in table.columns if name not in ("init_node", "term_node")]
    infinite = {
        name: pd.to_numeric(table.columns[name], errors="coerce") == np.inf for name in names
    }
    closed = np.zeros(len(table.rows), dtype=bool)
    for name in infinite.keys() & {*_COSTS, cost}:
        closed |= infinite[name]
    attributes, unusable = {}, {}
    for name in names:
        # Features stay finite, since a weight of 0 times infinity would be NaN.
        cells = np.where(closed & infinite[name], "0", table.columns[name])
        try:
            attributes[name] = replace(table, columns={name: cells}).finite(name)
        except ValueError as reason:
            unusable[name] = str(reason)
    return attributes, unusable, closed


def _node_numbers(table: Table, column: str) -> np.ndarray:
    values = table.numbers(column)
    whole = (values >= 0) & (values < 2**53) & (values == np.floor(values))
    table.require(whole, column, "is not a node's number")
    return values.astype(np.int64)


def _read_positions(path: str | Path, numbers: np.ndarray) -> np.ndarray:
    text = read_tntp_text(path, "node")
    if not text.rows:
        raise ValueError(f"{path} has no nodes")
    table = as_table(path, text, NODES)
    row_of = {node: row for row, node in enumerate(_node_numbers(table, "node"))}
    if missing := [node for node in numbers if node not in row_of]:
        raise ValueError(f"{path} has no row for node {listed(missing)}")
    position = np.stack([table.finite("x"), table.finite("y")], axis=1)
    return position[[row_of[node] for node in numbers]]
