"""Known demonstrations reduced to counts, after which no work depends on the number of rows."""

import functools
import math
from typing import Any, NamedTuple, Self

import numpy as np

from ..model import checks
from ..numerics.devices import fetched
from ..planning.plan import Plan, follows_links, log_policy_at
from .demonstrations import Demonstrations
from .indices import PADDING, checked_indices, sizes_for
from .padding import padded, padded_length


class ImpossibleChoiceError(ValueError):
    """Carries the `row` and the `reason`, for a caller that knows the row by another name."""

    row: int
    reason: str

    @classmethod
    def at(cls, row: int, demos: Demonstrations, reason: str) -> Self:
        """For a row of the demonstrations."""
        error = cls(
            f"row {row} takes action {demos.action[row]} in state {demos.state[row]}, {reason}"
        )
        error.row, error.reason = row, reason
        return error


class Counts(NamedTuple):
    """How often each of C distinct choices was made. The last few may be padding."""

    where: dict[str, np.ndarray]
    """Each `[C]`: the choice's task, step, state and action, as far as the plan has such axes."""
    times: np.ndarray
    """`[C]`."""
    choice: np.ndarray
    """`[N]`: the choice that each row makes, or any other if the row does not count."""
    demos: Demonstrations

    def padded(self) -> "Counts":
        """With a length that other demonstrations of about this size share."""
        length = padded_length(len(self.times))
        index = {name: padded(x, length, PADDING) for name, x in self.where.items()}
        return self._replace(where=index, times=padded(self.times, length, 0))

    def require_possible(self, impossible: np.ndarray, why: str) -> None:
        """Raises `ValueError` at the first row whose choice is flagged in `[C]`."""
        if (impossible & (self.times > 0)).any():
            row = int(np.argmax(impossible[self.choice] & (self.demos.counted > 0)))
            raise ImpossibleChoiceError.at(row, self.demos, why)

    def require_allowed(self, plan: Plan) -> None:
        """Raises `ValueError` at a choice that no member could make at any temperature."""
        if follows_links(plan):  # Whose table of Q may not fit. Its logs never underflow.
            where: Any = self.where
            task = where.get("task") if plan.batch_shape else None
            worth = fetched(log_policy_at(plan, where["state"], None, task, where["action"]))
        else:
            q: Any = fetched(plan.q)
            q = q[None] if "task" in self.where and not plan.batch_shape else q
            worth = q[..., *self.where.values()]
        why = "which cannot be chosen: it is forbidden or leads nowhere, or the episode has ended"
        why += (
            ""
            if self.demos.stop is None
            else " (for trips that pass their goals, see pass_through)"
        )
        self.require_possible((worth == -np.inf).reshape(-1, len(self.times)).all(0), why)


def counts_for(plan: Plan, demos: Demonstrations) -> Counts:
    """Checks the demonstrations against the shape of a plan, and counts them."""
    sizes = sizes_for(plan, 0 if plan.horizon == 1 else demos.step, demos.task)
    return _count(demos, tuple(sizes.items()))


@functools.lru_cache(maxsize=2)
def _count(demos: Demonstrations, axes: tuple[tuple[str, int], ...]) -> Counts:
    sizes, weight = dict(axes), demos.counted
    checks.require("weight", weight, checks.WEIGHT, ["row"])
    columns = checked_indices({"step": np.zeros(len(demos), int)} | demos.columns, sizes)
    shape = tuple(sizes.values())
    flat = np.ravel_multi_index(list(columns.values()), shape, mode="clip")
    # A row that does not count takes the place of one that does.
    flat = np.where(weight > 0, flat, flat[np.argmax(weight > 0)])
    if math.prod(shape) <= 8 * len(flat):
        present = np.bincount(flat) > 0
        seen, choice = np.flatnonzero(present), (np.cumsum(present) - 1)[flat]
    else:
        seen, choice = np.unique(flat, return_inverse=True)
    index = dict(zip(sizes, np.array(np.unravel_index(seen, shape), np.int32), strict=True))
    return Counts(index, np.bincount(choice, weight), choice, demos)
