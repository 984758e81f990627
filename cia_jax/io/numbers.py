"""Numbers as people type them, with a decimal point or a decimal comma."""

import re
from collections.abc import Iterable

import numpy as np

# Whole cells that can be read only one way: 0,5 and 12,25, but not 1,250.
_PROOF = {
    mark: re.compile(
        rf"^(?![^\d\n]*[1-9]\d{{0,2}}[{mark}]\d{{3}}[^\d\n]*$)"
        rf"[^\w\n,.]*\d*[{mark}]\d+(?:[eE][+-]?\d+)?[^\w\n]*$",
        re.MULTILINE,
    )
    for mark in ".,"
}
_AMBIGUOUS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
# By decimal mark: digits in threes, with the other mark, a space or an apostrophe between them.
_GROUPED = {
    mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}([{other}\s'’])\d{{3}}(?:\1\d{{3}})*(?:[{mark}]\d+)?")
    for mark, other in [(".", ","), (",", ".")]
}


def decimal_marks(columns: Iterable[np.ndarray]) -> list[str]:
    """The decimal marks that some cell of these text columns is proof of."""
    texts = ["\n".join(column) for column in columns]
    return [m for m, proof in _PROOF.items() if any(m in t and proof.search(t) for t in texts)]


def unambiguous(text: str) -> str:
    """A decimal with a fourth place where three could pass for thousands: 1.125 is 1.1250."""
    return f"{text}0" if _AMBIGUOUS.fullmatch(text) else text


def parse_number(cell: str, decimal: str | None, *, stated: bool = False) -> float:
    """Read one cell. `1,250` has thousands only if the user has `stated` the decimal mark."""
    text = cell.strip().replace("−", "-")
    if not text:
        raise ValueError("is not a number: the cell is empty")
    scale = 100 if text.endswith("%") else 1
    text = text.removesuffix("%").rstrip()
    if _AMBIGUOUS.fullmatch(text) and not (stated or (decimal and decimal in text)):
        raise ValueError("could be a decimal or thousands; set the decimal option to '.' or ','")
    for mark in decimal or ".,":
        if grouped := _GROUPED[mark].fullmatch(text):
            text = text.replace(grouped[1], "")
            break
    if decimal == "," and "." in text:
        raise ValueError("has a point, but this table has decimal commas; use one kind throughout")
    if decimal != ".":
        text = text.replace(",", ".")
    try:
        # Python would read 1_2, which is somebody's identifier, as 12.
        return float(text.replace("_", "?")) / scale
    except ValueError:
        has_digits = any(c.isdigit() for c in text)
        advice = f"; write it like -1234{decimal or '.'}5" if has_digits else ""
        raise ValueError(f"is not a number{advice}") from None
