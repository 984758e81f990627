"""Plans and episodes as data frames under the user's labels."""

import math
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from ..model.labelled import LabelledMDP
from ..model.memory import require_memory
from .steps import at_step

if TYPE_CHECKING:
    from .. import Episodes, Plan

_BYTES_PER_ROW = 160  # Six columns, their index arrays and a copy while the frame is built.


def require_room_for_policy(n_rows: int) -> None:
    require_memory(n_rows * _BYTES_PER_ROW, f"a policy table of {n_rows:,} rows")


def policy_table(
    model: LabelledMDP,
    plan: "Plan",
    *,
    step: int | None = None,
    states: slice | np.ndarray = slice(None),
) -> pd.DataFrame:
    """`state, action, value, q, probability` for each action that can be taken.

    A state with no such action has one row, with none. A plan with a horizon adds `step` in
    front, and a batch adds `member`, its flat index. `step` and `states` keep part of the table.
    """
    labels, slots = model.states[states], model.slots[states]
    steps = np.arange(plan.horizon or 1) if step is None else np.array([step])
    batch = plan.batch_shape
    require_room_for_policy(math.prod(batch) * len(steps) * slots.size)
    value, q, policy = (at_step(plan, f, step)[:, :, states] for f in ("value", "q", "policy"))

    possible = (q != -np.inf) & (slots >= 0) & (policy.sum(axis=-1, keepdims=True) != 0)
    shown = possible.copy()
    shown[..., 0] |= ~possible.any(axis=-1)
    member, time, state, slot = where = np.nonzero(shown)
    acts = possible[where]
    columns = {
        **({"member": member} if batch else {}),
        **({} if plan.horizon is None else {"step": steps[time]}),
        "state": labels[state],
        "action": np.where(acts, model.actions[slots[state, slot]], np.array(None)),
        "value": value[member, time, state],
        "q": np.where(acts, q[where], np.nan),
        "probability": np.where(acts, policy[where], np.nan),
    }
    return pd.DataFrame(columns)


def choices_table(model: LabelledMDP, episodes: "Episodes") -> pd.DataFrame:
    """`episode, step, state, action, next_state, reward`, as `read_choices` reads them.

    Episodes of a batch of plans add `task`, the plan's flat index, and are numbered throughout.
    """
    *batch, n_episodes, n_steps = episodes.action.shape
    state = np.asarray(episodes.state).reshape(-1, n_steps + 1)
    action = np.asarray(episodes.action).reshape(-1, n_steps)
    episode, step = where = np.nonzero(action >= 0)
    columns = {
        **({"task": episode // n_episodes} if batch else {}),
        "episode": episode,
        "step": step,
        "state": model.states[state[where]],
        "action": model.actions[model.slots[state[where], action[where]]],
        "next_state": model.states[state[episode, step + 1]],
        "reward": np.asarray(episodes.reward).reshape(-1, n_steps)[where],
    }
    return pd.DataFrame(columns)
