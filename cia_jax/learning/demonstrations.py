"""Observed choices."""

from collections.abc import Iterable
from typing import Any, Self

import jax
import numpy as np

from ..forward.sampling import Episodes
from ..model import checks

_COLUMNS = ("state", "action", "episode", "step", "task", "weight")


@jax.tree_util.register_static
class Demonstrations:
    """A table with one row for each choice. Every column is `[N]`, and stays on the host.

    Args:
        state, action: the choice.
        episode: any labels. Rows with one label form a cluster for sandwich standard errors.
        step: from 0. A plan with a horizon above 1 needs it.
        task: the member of the plan's one batch axis that made the choice: a goal or a subject.
        weight: a count. Weight 3 equals the row three times.
    """

    def __init__(
        self,
        state: Any,
        action: Any,
        *,
        episode: Any = None,
        step: Any = None,
        task: Any = None,
        weight: Any = None,
    ) -> None:
        def numbers(name: str, x: Any) -> np.ndarray:
            return _frozen(checks.indices(name, x, None, ["row"]))

        self.state, self.action = numbers("state", state), numbers("action", action)
        self.step = None if step is None else numbers("step", step)
        self.task = None if task is None else numbers("task", task)
        self.episode = None if episode is None else _frozen(_codes(episode))
        self.weight = None
        if weight is not None:
            self.weight = _frozen(np.asarray(checks.as_array("weight", weight), np.float64))
        for name, column in self._columns().items():
            if column.shape != self.state.shape:
                raise ValueError(f"{name} has shape {column.shape}, but state has {len(self)} rows")
        if self.weight is not None:
            checks.require("weight", self.weight, checks.WEIGHT, ["row"])
        if not (len(self) if self.weight is None else self.weight.any()):
            raise ValueError("the demonstrations hold no choices")

    @classmethod
    def from_episodes(
        cls, episodes: Iterable[Any], *, task: Any = None, weight: Any = None
    ) -> Self:
        """From episodes of any lengths, each a pair `(states, actions)` that begins at step 0.

        `states` may end with the state in which the episode stopped. `task` and `weight` have one
        entry for each episode.
        """
        states, actions = [], []
        for i, episode in enumerate(episodes):
            if np.isscalar(episode) or len(episode) != 2 or any(np.ndim(x) != 1 for x in episode):
                raise ValueError(f"episode {i} must be a pair of sequences, (states, actions)")
            state, action = map(np.asarray, episode)
            if len(state) - len(action) not in (0, 1):
                raise ValueError(f"episode {i} has {len(state)} states and {len(action)} actions")
            states.append(state[: len(action)])
            actions.append(action)
        lengths = np.array([len(action) for action in actions], int)
        owner = np.repeat(np.arange(len(lengths)), lengths)

        def repeated(name: str, x: Any) -> Any:
            if x is not None and np.shape(x) != lengths.shape:
                raise ValueError(f"{name} has shape {np.shape(x)}, for {len(lengths)} episodes")
            return None if x is None else np.asarray(x)[owner]

        return cls(
            np.concatenate([np.zeros(0, int), *states]),
            np.concatenate([np.zeros(0, int), *actions]),
            episode=owner,
            step=np.arange(len(owner)) - (np.cumsum(lengths) - lengths)[owner],
            task=repeated("task", task),
            weight=repeated("weight", weight),
        )

    @classmethod
    def from_rollout(cls, episodes: Episodes) -> Self:
        """From the result of `rollout`. A batch axis becomes `task`."""
        state, action = np.asarray(episodes.state), np.asarray(episodes.action)
        if action.ndim > 3:
            raise ValueError(
                f"the episodes have batch shape {action.shape[:-2]}; tasks need one axis"
            )
        if (state[..., 0] < 0).any():
            raise ValueError("some of the episodes come from a plan that did not converge")
        *owner, step = taken = np.nonzero(action >= 0)
        return cls(
            state[taken],
            action[taken],
            episode=np.ravel_multi_index(owner, action.shape[:-1]),
            step=step,
            task=owner[0] if action.ndim == 3 else None,
        )

    @classmethod
    def from_frame(cls, frame: Any, **columns: str | None) -> Self:
        """From a data frame, or a mapping of columns, in which states and actions are numbers.

        Columns have the constructor's names unless mapped, as in `action="decision"`. `step=None`
        leaves one out. For labels, use `read_choices`.
        """
        if unknown := set(columns) - set(_COLUMNS):
            raise ValueError(f"{min(unknown)} is not one of {', '.join(_COLUMNS)}")
        names = {n: n for n in _COLUMNS if n in frame or n in _COLUMNS[:2]} | columns
        for name in names.values():
            if name is not None and name not in frame:
                raise ValueError(f"the frame has no column {name!r}")
        found = {role: np.asarray(frame[name]) for role, name in names.items() if name is not None}
        return cls(**found)

    def _columns(self) -> dict[str, np.ndarray]:
        return {name: x for name in _COLUMNS if (x := getattr(self, name)) is not None}

    def __len__(self) -> int:
        return len(self.state)

    def __getitem__(self, rows: Any) -> Self:
        """The rows that a mask, a slice or a list of numbers selects."""
        return type(self)(**{name: x[rows] for name, x in self._columns().items()})

    def __repr__(self) -> str:
        return f"Demonstrations({len(self):,} rows of {', '.join(self._columns())})"


def _frozen(x: np.ndarray) -> np.ndarray:
    """A copy that cannot change, since counts made from it are kept."""
    x = np.array(x)
    x.flags.writeable = False
    return x


def _codes(labels: Any) -> np.ndarray:
    """Integers as they are, and other labels numbered."""
    labels = np.asarray(labels)
    missing = labels != labels
    if labels.dtype == object:
        missing |= labels == np.array(None)
        labels = labels.astype(str)
    if missing.any():
        raise ValueError(f"episode at row {int(np.argmax(missing))} is missing")
    return labels if labels.dtype.kind in "iu" else np.unique(labels, return_inverse=True)[1]
