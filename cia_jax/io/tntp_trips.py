"""The demand in a TNTP trips file."""

import re
from decimal import Decimal
from pathlib import Path

import numpy as np

from ..model.names import quoted
from .table import Table
from .tntp_text import read_tntp_text, words

_ORIGIN = re.compile(r"\s*origin\s*([^\s;:]+)", re.I)
_TOTAL = re.compile(r"\d+\.?\d*([eE][-+]?\d{1,3})?")


def is_tntp(path: str | Path) -> bool:
    """Whether the file has the format's suffix or, as older `.txt` files do, its metadata."""
    with open(path, "rb") as file:
        return Path(path).suffix.lower() == ".tntp" or b"<END OF METADATA>" in file.read(4096)


def read_trips(path: str | Path) -> tuple[Table, np.ndarray]:
    """The table `origin, destination, trips`, and for each entry the row that names its origin."""
    text = read_tntp_text(path, "trips")
    cells: list[str] = []
    lines = []
    origin, origin_row = "", 0
    for row, line in text.rows:
        if heading := _ORIGIN.match(line):
            origin, origin_row, line = heading[1], row, line[heading.end() :]
        # Files put a colon after the destination, and the format's description a comma.
        entries = words(line.replace(":" if ":" in line else ",", " : "))
        if len(entries) % 3 or set(entries[1::3]) - {":"} or not origin:
            expected = "'destination : trips;'" if origin else "'Origin' and its number"
            raise ValueError(f"{path}, row {row}: expected {expected}, not {quoted(line.strip())}")
        cells += entries
        lines.append((row, origin, origin_row, len(entries) // 3))
    if not cells:
        raise ValueError(f"{path} has no trips")
    rows, origins, origin_rows, counts = zip(*lines, strict=True)
    columns = {
        "origin": np.array(origins, dtype=object).repeat(counts),
        "destination": np.array(cells[::3], dtype=object),
        "trips": np.array(cells[2::3], dtype=object),
    }
    headers = {name: name for name in columns}
    table = Table(str(path), columns, headers, [], np.repeat(rows, counts), is_text=True)
    if stated := text.metadata.get("totalodflow"):
        _require_total(table, stated)
    return table, np.repeat(origin_rows, counts)


def _require_total(table: Table, stated: str) -> None:
    if not _TOTAL.fullmatch(stated):
        raise ValueError(f"{table.name}: <TOTAL OD FLOW> is {quoted(stated)}, not a number")
    trips, total = table.amounts("trips"), float(stated)
    # The total is rounded to its last digit, and may predate the rounding of the entries. Their
    # errors add up as a random walk does, and are trusted to stay within 0.1%.
    last_digit = 10.0 ** min(int(Decimal(stated).as_tuple().exponent), 300)
    places = max(len(cell.partition(".")[2]) for cell in set(table.columns["trips"]))
    drift = np.clip(len(trips) ** 0.5 * 10.0**-places, 1e-4 * total, 1e-3 * total)
    if not abs(trips.sum() - total) <= last_digit / 2 + drift < np.inf:
        raise ValueError(
            f"{table.name}, row {table.rows[-1]}: the trips sum to {trips.sum():.10g}, but "
            f"<TOTAL OD FLOW> is {stated}; if the file is not cut short, correct that total"
        )
