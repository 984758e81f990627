"""What the commands print. Users' text is never read as markup or sent as control characters."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..model.names import printable

MOST_ROWS = 24


def say(line: str = "") -> None:
    Console().print(Text(printable(line)), soft_wrap=True)


def facts(**values: str) -> None:
    for name, value in values.items():
        if value:
            say(f"{name:<8} {value}")


def table(columns: Mapping[str, Any], aligned: Collection[str] = ()) -> None:
    """The numbers of an `aligned` column share their scale, so they get equally many decimals."""
    arrays = {name: np.asarray(column) for name, column in columns.items()}
    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for name, column in arrays.items():
        is_number = column.dtype.kind in "iuf"
        grid.add_column(name, justify="right" if is_number else "left", overflow="fold")
    for row in zip(*(_cells(c, name in aligned) for name, c in arrays.items()), strict=True):
        grid.add_row(*map(Text, row))
    Console().print(grid)


def _cells(column: np.ndarray, aligned: bool) -> list[str]:
    if column.dtype.kind != "f":
        return ["" if cell is None or cell != cell else printable(cell) for cell in column]
    largest, style = np.abs(column[np.isfinite(column)]).max(initial=0), "z.6g"
    if aligned and 1e-3 <= largest < 1e6:
        style = f"z.{5 - math.floor(math.log10(largest))}f"
    return ["" if math.isnan(cell) else format(float(cell), style) for cell in column]
