"""Bounds on a policy's expected number of steps, which prove that its episodes end."""

import jax.numpy as jnp
from jax import Array

from . import linear
from .convergence import Iterate
from .residual import Residual

# Past this, a closer bound on the number of steps is worth a linear solve.
_MOST_STEPS_FROM_COSTS = 4e6


def steps_from_costs(now: Residual, iterate: Iterate) -> Array:
    """A bound on the expected number of steps if every step costs something, and +inf if not.

    Values then rise at each step, and can do so only as often as their range allows.
    """
    acting, alive = now.chain.exit_probability < 1, iterate.relative > -jnp.inf
    top = jnp.maximum(iterate.offset.max(0), 0)
    below = jnp.where(alive, top - iterate.offset, 0)
    rise = -now.chain.drop(iterate.offset)[0] - 4 * now.bound
    steps = 2 + 2 * below.max(0) / jnp.maximum(jnp.where(acting, rise, jnp.inf).min(0), 0)
    return jnp.where(steps < _MOST_STEPS_FROM_COSTS, steps, jnp.inf)


def bounds_steps(now: Residual, step: linear.Attempt) -> Array:
    """Whether the expected number of steps is at most twice `step.x`, at every state."""
    shortfall = jnp.maximum(0.5 - now.chain.drop(step.x)[0], 0) + jnp.maximum(-step.x, 0)
    return (step.host_error < 0.1) | (shortfall.sum(0) == 0)
