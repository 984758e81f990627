"""Find the table in a CSV or TSV file, a JSON list of rows, or a data frame."""

import csv
import json
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd

from ..model.names import canonical, listed, name_key, quoted
from .numbers import decimal_marks
from .spelling import resembles
from .table import Table
from .text import read_lines

TableSource: TypeAlias = str | Path | pd.DataFrame

_DELIMITERS = ",;\t|"
_HEAD_ROWS = 100


class MissingColumns(ValueError):
    """The error for a table whose `header` lacks the names in `missing`."""

    header: Sequence[str]
    missing: Sequence[str]


@dataclass(frozen=True)
class Schema:
    """The roles that a table's columns can have."""

    required: tuple[str, ...]
    optional: tuple[str, ...]
    labels: tuple[str, ...]

    @property
    def roles(self) -> tuple[str, ...]:
        return self.required + self.optional


def read_table(
    source: TableSource,
    schema: Schema,
    columns: Mapping[str, str | None] | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8",
) -> Table:
    """Read `source`. `columns` maps a role to the header that has it, or to None for no column."""
    columns = dict(columns or {})
    for role, title in columns.items():
        if role not in schema.roles:
            raise ValueError(f"columns: {quoted(role)} is not one of {listed(schema.roles)}")
        if title is None and role in schema.required:
            raise ValueError(f"columns: {quoted(role)} is required and cannot be left out")
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ',', not {quoted(decimal)}")
    names = {role: columns.get(role, role) for role in schema.roles}
    needed = [name for role, name in names.items() if name and role in (*schema.required, *columns)]

    if isinstance(source, pd.DataFrame):
        table = _from_frame("the data frame", source, names, needed)
    elif Path(source).suffix.lower() == ".json":
        table = _from_frame(str(source), _read_records(source), names, needed)
    else:
        table, delimiter = _from_text(source, names, needed, encoding)
        _warn_of_swallowed_rows(table, schema, delimiter)
        table = replace(table, decimal=decimal or _decimal_mark(table, schema, delimiter))
    _warn_of_misspelt_columns(table, [role for role in schema.optional if role not in columns])
    return replace(table, decimal=decimal, decimal_stated=True) if decimal else table


def _from_text(
    source: str | Path, names: Mapping[str, str | None], needed: Sequence[str], encoding: str
) -> tuple[Table, str]:
    """The table in a delimited file, and its delimiter."""
    try:
        delimiter, header_row, header, cells = _read_cells(source, needed, encoding)
    except UnicodeError:
        raise ValueError(
            f"{source} is not {encoding} text; save it as CSV UTF-8, or set the encoding option "
            "(cp1252 for Windows' CSV, utf-16 for its Unicode text)"
        ) from None
    rows = np.arange(len(cells[0])) + header_row
    keep = _holds_data(cells, header)
    cells, rows = [column[keep] for column in cells], rows[keep]
    _refuse_overflow(source, cells[len(header) :], rows, delimiter)
    return _assign_roles(str(source), header, cells, rows, names, is_text=True), delimiter


def _from_frame(
    name: str, frame: pd.DataFrame, names: Mapping[str, str | None], needed: Sequence[str]
) -> Table:
    header = [canonical(column) for column in frame.columns]
    _require_columns(name, header, needed)
    frame = frame.dropna(how="all")
    cells = [column.to_numpy() for _, column in frame.items()]
    return _assign_roles(name, header, cells, frame.index.to_numpy(), names, is_text=False)


def _read_records(path: str | Path) -> pd.DataFrame:
    try:
        records = json.loads("\n".join(read_lines(path)))
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}, line {error.lineno}: not JSON: {error.msg}") from None
    if not isinstance(records, list) or not all(isinstance(row, dict) for row in records):
        raise ValueError(f"{path}: expected a list of objects, one for each row")
    return pd.DataFrame(records, index=range(1, len(records) + 1), dtype=object)


def _read_cells(
    path: str | Path, needed: Sequence[str], encoding: str
) -> tuple[str, int, list[str], list[np.ndarray]]:
    """The delimiter, the header's row number, the header, and every cell from that row down."""
    encoding = "utf-8-sig" if name_key(encoding) == "utf8" else encoding
    try:
        with open(path, encoding=encoding, newline="") as file:
            head = list(islice(file, _HEAD_ROWS))
    except LookupError:
        raise ValueError(f"encoding: {quoted(encoding)} is not a known text encoding") from None
    delimiter, index, records = _find_header(path, head, needed)
    header = [canonical(cell) for cell in records[index]]
    while header and not header[-1]:
        header.pop()
    _require_columns(f"{path}, row {index + 1}", header, needed)
    try:
        # Everything is text and blank rows are kept, so NA, 007 and the row numbers survive.
        frame = pd.read_csv(
            path,
            sep=delimiter,
            encoding=encoding,
            skiprows=index,
            names=range(max(map(len, records[index:]))),
            dtype=object,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except pd.errors.ParserError as error:
        raise ValueError(_parser_message(path, str(error), delimiter)) from None
    return delimiter, index + 1, header, [column.to_numpy() for _, column in frame.items()]


def _find_header(
    path: str | Path, head: list[str], needed: Sequence[str]
) -> tuple[str, int, list[list[str]]]:
    """The header is the first row that, split by some delimiter, has the most needed names."""
    wanted = {name_key(name) for name in needed}
    try:
        splits = {
            d: list(csv.reader(head, delimiter=d, skipinitialspace=True)) for d in _DELIMITERS
        }
    except csv.Error as error:
        raise ValueError(f"{path} is not a table: {error}") from None
    scores = {
        (delimiter, index): (len(wanted & set(map(name_key, record))), len(record) > 1, -index)
        for delimiter, records in splits.items()
        for index, record in enumerate(records)
        if any(record)
    }
    if not scores:
        raise ValueError(f"{path} is empty")
    delimiter, index = max(scores, key=scores.__getitem__)
    return delimiter, index, splits[delimiter]


def _require_columns(place: str, header: Sequence[str], needed: Sequence[str]) -> None:
    present = set(map(name_key, header))
    if missing := [name for name in needed if name_key(name) not in present]:
        error = MissingColumns(
            f"{place}: no column {listed(missing)} among {listed(header)}; "
            "add a header, or map other names with the columns option"
        )
        error.header, error.missing = header, missing
        raise error


def _parser_message(path: str | Path, message: str, delimiter: str) -> str:
    if found := re.search(r"fields in line (\d+)", message):
        return _overflow_message(path, int(found[1]), delimiter)
    if found := re.search(r"inside string starting at row (\d+)", message):
        return f"{path}, row {int(found[1]) + 1}: a quotation mark is never closed"
    return f"{path} is not a table: {message.strip()}"


def _overflow_message(path: str | Path, row: int, delimiter: str) -> str:
    return (
        f"{path}, row {row}: more cells than the header; "
        f"give every column a name, and quote cells that hold {delimiter!r}"
    )


def _refuse_overflow(
    path: str | Path, beyond_header: list[np.ndarray], rows: np.ndarray, delimiter: str
) -> None:
    for column in beyond_header:
        for index in np.flatnonzero(column != ""):
            if column[index].strip():
                raise ValueError(_overflow_message(path, rows[index], delimiter))


def _holds_data(cells: list[np.ndarray], header: Sequence[str]) -> np.ndarray:
    """False for blank rows and for the header, which recurs where files were joined."""
    keep = np.ones(len(cells[0]), dtype=bool)
    for pattern in ([""] * len(cells), header):
        matching = np.arange(len(keep))
        for column, text in zip(cells, pattern, strict=False):
            codes, distinct = pd.factorize(column[matching])
            same = np.array([canonical(cell) == text for cell in distinct], dtype=bool)
            matching = matching[same[codes]]
        keep[matching] = False
    return keep


def _assign_roles(
    name: str,
    header: Sequence[str],
    cells: Sequence[np.ndarray],
    rows: np.ndarray,
    names: Mapping[str, str | None],
    is_text: bool,
) -> Table:
    if not len(rows):
        raise ValueError(f"{name} has a header but no rows")
    position: dict[str, int] = {}
    for index, title in enumerate(header):
        if title and position.setdefault(name_key(title), index) != index:
            raise ValueError(f"{name}: two columns are named {quoted(title)}")
    keys = {role: name_key(title) for role, title in names.items() if title}
    roles = {role: position[key] for role, key in keys.items() if key in position}
    # A column named after a role that the user gave to another column is set aside.
    taken = {*keys.values(), *map(name_key, names)}
    extra = {header[index]: index for key, index in position.items() if key not in taken}
    chosen = roles | extra
    return Table(
        name=name,
        columns={key: cells[index] for key, index in chosen.items()},
        headers={key: header[index] for key, index in chosen.items()},
        extra=list(extra),
        rows=rows,
        is_text=is_text,
    )


def _decimal_mark(table: Table, schema: Schema, delimiter: str) -> str | None:
    """The mark that the cells prove, or else the one that the delimiter implies, if any."""
    numeric = [key for key in table.columns if key not in schema.labels]
    # Columns with a role speak first: an extra one may be a list or a date.
    for keys in ([key for key in numeric if key not in table.extra], table.extra):
        if marks := decimal_marks(table.columns[key] for key in keys):
            return marks[0]
    return "." if delimiter == "," else None


def _warn_of_swallowed_rows(table: Table, schema: Schema, delimiter: str) -> None:
    """Two stray quotation marks make one valid cell of all the rows between them."""
    for key, column in table.columns.items():
        if "\n" not in (text := "".join(column)) and "\r" not in text:
            continue
        # A note may well have lines and commas, so it takes a whole row's worth of them.
        least = 1 if key in schema.labels else len(table.columns) - 1
        for index, cell in enumerate(column):
            if cell.count(delimiter) >= least and re.search(r"[\r\n]", cell):
                warnings.warn(
                    f"{table.place(index, key)}: {quoted(cell)} is read as one cell; "
                    "if it is several rows, remove the stray quotation marks",
                    stacklevel=4,
                )
                return


def _warn_of_misspelt_columns(table: Table, roles: Sequence[str]) -> None:
    """A column `rewards` would otherwise pass as a feature, and leave every reward 0."""
    for role in roles:
        for name in [] if role in table else table.extra:
            if resembles(name, role):
                warnings.warn(
                    f"{table.name}: column {quoted(name)} is not read as '{role}'; "
                    "if it should be, rename it or map it with the columns option",
                    stacklevel=4,
                )
