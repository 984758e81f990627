"""The parts of any TNTP file: its metadata, the comments that may be a header, and its rows."""

import re
from pathlib import Path
from typing import NamedTuple

from ..model.names import name_key
from .text import read_lines

_TAG = re.compile(r"\s*<(.*?)>\s*(\S*)")
_NUMBER = re.compile(r"[-+]?\.?\d[^,]*,?[^,]*$")  # At most one comma: a row of CSV is no number.
_CONTENTS = {
    "network": "links and their attributes",
    "trips": "the demand between zones",
    "node": "the coordinates of nodes",
    "flow": "the traffic on links",
}


class TntpText(NamedTuple):
    """Metadata by `name_key`, the text above the data, and each line of data with its number."""

    metadata: dict[str, str]
    comments: list[str]
    rows: list[tuple[int, str]]


def read_tntp_text(path: str | Path, kind: str) -> TntpText:
    """Read a file that should be of this `kind`: network, trips or node."""
    text = TntpText({}, [], [])
    for number, whole in enumerate(read_lines(path), 1):
        line, _, comment = whole.partition("~")
        if tag := _TAG.match(line):
            if "endofmetadata" not in text.metadata:
                text.rows.clear()  # Whatever came before the metadata was a title.
            text.metadata[name_key(tag[1])] = tag[2]
        elif line.strip("; \t") and (text.rows or _is_data(line)):
            text.rows.append((number, line))
        if not text.rows:
            text.comments.append(comment or line)
    if text.rows and (found := _kind(text)) != kind:
        raise ValueError(
            f"{path} is a TNTP {found} file, with {_CONTENTS[found]}; "
            f"give a {kind} file, with {_CONTENTS[kind]}"
        )
    return text


def words(line: str) -> list[str]:
    """The cells of a line that are not empty."""
    return line.replace(";", " ").split()


def _is_data(line: str) -> bool:
    """False for a title or a header that lacks the `~` of a comment."""
    cells = words(line.replace(":", " "))
    mostly_numbers = 2 * sum(bool(_NUMBER.match(cell)) for cell in cells) > len(cells)
    return mostly_numbers or bool(re.match(r"\s*origin\s*\d", line, re.I))


def _kind(text: TntpText) -> str:
    """What the file holds, judged by its contents, since files do get each other's names."""
    if "totalodflow" in text.metadata or text.rows[0][1].lstrip().lower().startswith("origin"):
        return "trips"
    header = next((line.lower() for line in reversed(text.comments) if words(line)), "")
    has_costs = re.search("length|free|fftt", header)
    if re.match(r"\s*(from|tail|init).*\b(volume|flow)\b", header) and not has_costs:
        return "flow"
    if has_costs or "numberoflinks" in text.metadata:
        return "network"
    if re.match(r"\s*node\w*\s+[xy]", header):
        return "node"
    # With no header to go by, a node has three numbers and a flow four.
    return {3: "node", 4: "flow"}.get(max(len(words(row)) for _, row in text.rows), "network")
