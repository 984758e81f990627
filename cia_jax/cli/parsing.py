"""The small languages of option values."""

import csv
import math

import numpy as np

from ..model.memory import require_memory
from ..model.names import quoted


def temperatures(text: str) -> np.ndarray:
    """Numbers and geometric ranges LOW:HIGH:COUNT, separated by commas."""
    return np.concatenate([_temperature_range(item) for item in text.split(",")])


def _temperature_range(item: str) -> np.ndarray:
    match item.split(":"):
        case [one]:
            if (value := number(one, "--temperatures")) < 0:
                raise ValueError(f"--temperatures: {value:g} is negative")
            return np.array([value])
        case [low, high, count] if count.strip().isdecimal() and int(count) > 0:
            ends = number(low, "--temperatures"), number(high, "--temperatures")
            if min(ends) <= 0:
                raise ValueError(
                    f"--temperatures: the geometric range {quoted(item)} needs ends above 0; "
                    "to include 0, write 0,0.01:10:64"
                )
            require_memory(int(count) * 64, f"{int(count):,} temperatures")
            return np.geomspace(*ends, int(count))
    raise ValueError(f"--temperatures: {quoted(item)} is not a range such as 0.01:10:64")


def number(text: str, option: str) -> float:
    try:
        if math.isfinite(value := float(text)):
            return value
    except ValueError:
        pass
    raise ValueError(f"{option}: {quoted(text)} is not a finite number")


def names(values: list[str] | None) -> list[str]:
    """The items of a repeatable comma list. An item that holds a comma goes in double quotes."""
    rows = csv.reader((" ".join(v.splitlines()) for v in values or []), skipinitialspace=True)
    return [item.strip() for row in rows for item in row if item.strip()]


def pairs(values: list[str] | None, option: str) -> list[tuple[str, str]]:
    """The items of such a list, each split at `=`. Names in a table may hold `=` themselves."""
    split = str.rpartition if option == "--weights" else str.partition
    found = []
    for item in names(values):
        name, equals, value = split(item, "=")
        if not equals:
            raise ValueError(f"{option}: {quoted(item)} is not of the form name=value")
        found.append((name.strip(), value.strip()))
    return found


def columns(values: list[str] | None, option: str) -> dict[str, str | None]:
    return {role: header or None for role, header in pairs(values, option)}
