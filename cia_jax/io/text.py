"""Text in files: reading it, and writing cells that a spreadsheet will not run as formulas."""

import re
from pathlib import Path

# Spreadsheets run a cell that starts with one of these, unless an apostrophe comes first. Labels
# that already start with apostrophes gain one more, so that reading undoes writing exactly.
_FORMULA = re.compile(r"'*\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")


def defuse(text: str) -> str:
    """The cell that a spreadsheet shows as `text` without running it."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def undefuse(cell: str) -> str:
    """The inverse of `defuse`."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def read_lines(path: str | Path) -> list[str]:
    """The lines of a small UTF-8 file."""
    try:
        return Path(path).read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from None
