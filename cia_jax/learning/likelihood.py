"""The probability of observed choices under a plan."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..forward.sampling import Episodes
from ..model import checks
from ..numerics.devices import everywhere, fetched
from ..planning.plan import Plan, log_policy_at
from .counts import Counts, counts_for
from .demonstrations import Demonstrations


def log_likelihood(plan: Plan, demos: Demonstrations | Episodes) -> Array:
    """`Σ weight · log policy`. It is differentiable in whatever the plan was made from.

    `task` indexes the plan's one batch axis. Without it, a batch of plans gives one total each.
    """
    counts = counts_for(plan, demos)
    total = _total(plan, counts.where, counts.times)
    if checks.is_known(total) and (np.asarray(total) == -np.inf).any():
        require_allowed(plan, counts)
    return total


def require_allowed(plan: Plan, counts: Counts) -> None:
    """Raises `ValueError` at a choice that is impossible at any temperature, for every member."""
    impossible = at_situations(fetched(plan.q), counts.where) == -np.inf
    counts.require_possible(
        impossible.reshape(-1, *counts.times.shape).all(0),
        "which cannot be chosen: it is forbidden or leads nowhere, or the episode has ended",
    )


def at_situations(table: Any, where: dict[str, Any]) -> Any:
    """The rows `[..., R, A]` of a table that is shaped like the policy."""
    table = everywhere(table) if isinstance(table, Array) else table
    return table[..., *(where[name] for name in ("task", "step", "state") if name in where), :]


def log_policy_in(plan: Plan, where: dict[str, Array]) -> Array:
    """`at_situations` for the log policy, skipping the other states where there are many."""
    return log_policy_at(plan, where["state"], where.get("step"), where.get("task"))


def weighted_total(log_policy: Array, times: Array) -> Array:
    """`Σ times · log policy`, to which an action that was never taken adds nothing."""
    return (times.astype(log_policy.dtype) * jnp.where(times != 0, log_policy, 0)).sum((-2, -1))


@jax.jit
def _total(plan: Plan, where: dict[str, Array], times: Array) -> Array:
    return weighted_total(log_policy_in(plan, where), times)
