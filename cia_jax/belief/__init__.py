"""Hidden states: inferring them, inferring an agent's goal, and acting on a belief.

A sensor `[..., S, O]` holds `p(observation | state)`. Its leading axes broadcast like a model's.
"""

from .averaging import average_q
from .decision import Decision
from .filtering import Beliefs, filter_states, smooth_states, update
from .goals import Goals, infer_goal
from .puzzles import Puzzle, t_maze, tiger
from .tree import expected_free_energy, look_ahead

__all__ = [
    "Beliefs",
    "Decision",
    "Goals",
    "Puzzle",
    "average_q",
    "expected_free_energy",
    "filter_states",
    "infer_goal",
    "look_ahead",
    "smooth_states",
    "t_maze",
    "tiger",
    "update",
]
