"""How trips end: on arriving at their goals, or by choosing to stop there."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..model import checks
from ..numerics.unstable import is_traced
from .counts import ImpossibleChoiceError
from .demonstrations import Demonstrations
from .indices import PADDING


def with_stops(demos: Demonstrations, terminal: Any, stop_action: int | None) -> Demonstrations:
    """With a further row for each trip's choice to stop, if the model has such an action.

    Without one, it raises `ValueError` at a known trip that ends away from its task's goal.
    """
    if demos.stop is None:
        return demos
    has_goals = terminal.ndim == 2 and demos.task is not None
    if stop_action is None:
        if has_goals and checks.is_known((demos, terminal)):
            _require_arrival(demos, np.asarray(terminal))
        return demos
    if has_goals:  # Some are zones, where a trip ends with no choice.
        xp: Any = jnp if is_traced((demos, terminal)) else np
        ended = xp.take(
            xp.asarray(terminal).ravel(), demos.task * terminal.shape[1] + demos.stop, mode="clip"
        )
        demos = Demonstrations(**demos.columns | {"stop": xp.where(ended, PADDING, demos.stop)})
    return (_stopping.__wrapped__ if is_traced(demos) else _stopping)(demos, stop_action)


def _require_arrival(demos: Demonstrations, terminal: np.ndarray) -> None:
    task, stop = np.asarray(demos.task), np.asarray(demos.stop)
    # An index that is out of range has its own error.
    rows = np.flatnonzero((stop != PADDING) & (task < len(terminal)) & (stop < terminal.shape[1]))
    if not (arrived := terminal[task[rows], stop[rows]]).all():
        why = "which ends its trip in a state that is not its goal"
        raise ImpossibleChoiceError.at(int(rows[arrived.argmin()]), demos, why)


@functools.lru_cache(maxsize=2)
def _stopping(demos: Demonstrations, action: int) -> Demonstrations:
    """Traced rows cannot be picked, so those that do not stop give padding."""
    traced = is_traced(demos)
    xp: Any = jnp if traced else np
    moves = (jax.tree.map(jnp.asarray, demos) if traced else demos).columns
    state = moves.pop("stop")
    stops = moves | {"state": state, "action": xp.where(state == PADDING, PADDING, action)}
    if demos.step is not None:
        stops["step"] = demos.step + (demos.action != PADDING)
    rows = slice(None) if traced else state != PADDING
    return Demonstrations(**{key: xp.concatenate([moves[key], stops[key][rows]]) for key in moves})
