"""Slippery grid worlds."""

import jax
import numpy as np

from ..model.grid import GOAL, START, Grid
from ..model.mdp import MDP

GRIDWORLD = Grid.from_picture(
    """
    .....
    .....
    .###.
    S...G
    ..H..
    """
)
# The hazard is priced so that the two routes are worth nearly the same at temperature 0.
GRIDWORLD_REWARDS = {"step": -1.0, "goal": 10.0, "hazard": -40.0}


def gridworld(*, slip: float = 0.2) -> MDP:
    """A 5 × 5 grid with a short route past a hazard and a long, safe one. Plan over 140 steps.

    The routes are nearly equal in the real dynamics. The exact backup, which counts on not
    slipping, prefers the short one. `GRIDWORLD` is the geometry.
    """
    return GRIDWORLD.mdp(slip=slip, **{f"{k}_reward": r for k, r in GRIDWORLD_REWARDS.items()})


def from_picture(
    picture: str,
    *,
    slip: float = 0.2,
    step_reward: float = -1.0,
    goal_reward: float = 10.0,
    hazard_reward: float = -40.0,
) -> MDP:
    """A grid drawn with `.` free, `#` wall, `S` start, `G` goal and `H` hazard.

    `Grid.from_picture(picture)` is the geometry.
    """
    return Grid.from_picture(picture).mdp(
        slip=slip, step_reward=step_reward, goal_reward=goal_reward, hazard_reward=hazard_reward
    )


def corner_to_corner(height: int, width: int) -> Grid:
    """An open grid with its start at the top left and its goal at the bottom right."""
    cells = Grid.open(height, width).cells
    if cells.size < 2:
        raise ValueError("a grid needs two cells, for its start and its goal")
    cells[0, 0], cells[-1, -1] = START, GOAL
    return Grid(cells)


def grid(height: int, width: int, *, slip: float = 0.2, step_reward: float = -1.0) -> MDP:
    """An open grid, crossed from the top left to the bottom right. State `y·width + x` is a cell.

    `Grid.open(height, width)` is the geometry.
    """
    return corner_to_corner(height, width).mdp(slip=slip, step_reward=step_reward)


def random_grid(height: int = 128, width: int = 128, *, slip: float = 0.2, seed: int = 0) -> MDP:
    """An open grid that never ends, with a standard normal reward for each state and action."""
    layout = Grid.open(height, width)
    # Drawn in float32, so that the model is the same in either precision.
    reward = np.random.default_rng(seed).standard_normal((height * width, 4), dtype=np.float32)
    dtype = jax.dtypes.canonicalize_dtype(float)
    return layout.mdp(slip=slip, step_reward=reward.astype(dtype, copy=False))
