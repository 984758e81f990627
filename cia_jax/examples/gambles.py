"""The smallest model on which the two backups disagree."""

import numpy as np

from ..model.mdp import MDP

GAMBLE_STATES = ("choosing", "paid", "won", "lost")
GAMBLE_ACTIONS = ("safe", "risky")


def gamble(*, safe: float = 1.0, win: float = 3.0, loss: float = -3.0, chance: float = 0.5) -> MDP:
    """One choice in state 0: action 0 pays `safe`; action 1 pays `win` with `chance`, or `loss`.

    At temperature 1 the soft backup gambles 27% of the time. The exact backup, which conditions
    on winning, gambles 79% of the time. States 1 to 3 (paid, won, lost) are terminal.
    """
    return MDP.from_edges(
        state=np.array([0, 0, 0]),
        action=np.array([0, 1, 1]),
        next_state=np.array([1, 2, 3]),
        probability=np.array([1, chance, 1 - chance], dtype=float),
        outcome_reward=np.array([safe, win, loss], dtype=float),
        terminal=np.array([False, True, True, True]),
    )
