"""Grid maps in the format of the Moving AI path-finding benchmarks."""

from pathlib import Path

import jax
import numpy as np

from ..model.grid import EIGHT_MOVES, FREE, WALL, WATER, Grid
from ..model.labelled import LabelledMDP
from ..model.mdp import MDP
from ..model.names import quoted
from .text import read_lines

# Ground and swamp are land, and out of bounds and trees are walls. As in the benchmark's own
# software, water joins only water.
_LAND, _SYMBOLS = ".GS", ".GS@OTW"


def read_map(
    path: str | Path, *, goal: tuple[int, int] | str | None = None, cost: float = 1.0
) -> LabelledMDP:
    """Read a `.map` file. `goal` is the cell (x, y): its column, then its row, from the top left.

    There are eight moves, each paying minus `cost` times its length, and none cuts a corner. At
    temperature 0 with discount 1, the value is minus the cost of the shortest path. The feature
    `length` is the move's length. Swamp is like any ground. No move joins water and land.
    """
    grid = Grid(_read_cells(path), EIGHT_MOVES)
    next_state = grid.neighbours()
    allowed = next_state != np.arange(len(next_state))[:, None]
    if not (moves := allowed.any(axis=1)).any():
        raise ValueError(f"{path} has no two free cells side by side")
    dtype = jax.dtypes.canonicalize_dtype(float)
    length = np.array([np.hypot(down, right) for _, down, right in grid.moves], dtype)
    length = np.broadcast_to(length, allowed.shape)
    mdp = MDP.from_successors(
        next_state[..., None],
        allowed[..., None].astype(dtype),
        -cost * length,
        initial=moves / moves.sum(),
    )
    model = LabelledMDP(
        mdp,
        states=grid.labels(),
        actions=np.array([move.name for move in grid.moves], dtype=object),
        slots=np.where(allowed, np.arange(len(grid.moves), dtype=np.int8), np.int8(-1)),
        features={"length": length},
        layout=grid,
    )
    return model if goal is None else model.with_goal(goal)


def _read_cells(path: str | Path) -> np.ndarray:
    lines = [(n, line.strip()) for n, line in enumerate(read_lines(path), 1) if line.strip()]
    end = next((i for i, (_, line) in enumerate(lines) if line.lower() == "map"), None)
    if end is None:
        raise ValueError(f"{path}: no line 'map' ends the header of a Moving AI map")
    header = {line.split()[0].lower(): line.split()[-1] for _, line in lines[:end]}
    for key in ("height", "width"):
        if not header.get(key, "").isdecimal():
            raise ValueError(f"{path}: the header needs a line such as '{key} 256'")
    height, width, rows = int(header["height"]), int(header["width"]), lines[end + 1 :]
    for number, row in rows:
        if unknown := row.lstrip(_SYMBOLS):
            raise ValueError(
                f"{path}, row {number}, column {len(row) - len(unknown) + 1}: "
                f"{quoted(unknown[0])} is not one of {_SYMBOLS}"
            )
        if len(row) != width:
            raise ValueError(f"{path}, row {number}: {len(row)} cells, but the width is {width}")
    if len(rows) != height:
        raise ValueError(f"{path}: {len(rows)} rows of cells, but the height is {height}")
    cells = np.frombuffer("".join(row for _, row in rows).encode(), "S1").reshape(height, width)
    land = np.isin(cells, [symbol.encode() for symbol in _LAND])
    return np.where(land, FREE, np.where(cells == WATER, WATER, WALL))
