"""A particle filter on the evidence of being optimal, for one first action.

Every particle tries every action, and the next particles are drawn from all those candidates with
weights `w(a|s) exp((reward + potential after − potential before) / β)`. The potential is the guide,
until an episode stops and it becomes the terminal value. Its terms cancel along a trajectory, so it
changes where particles go and not what they estimate.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..bellman import Prior, soft_policy, soft_value
from ..model import checks
from ..model.inverse_cdf import InverseCDF
from ..numerics.softmax import finite_part, scale
from .simulator import Simulator

SOURCES = {
    "step's reward": checks.REWARD,
    "guide's or terminal_value's result": checks.REWARD,
    "action_prior's result": checks.WEIGHT,
}
"""The numbers that a simulator supplies, in the order of `Run.faults`."""


class Run(NamedTuple):
    """What one population of particles found."""

    q: Array
    """`β log` of an unbiased estimate of the evidence."""
    effective_sample_size: Array
    faults: Array
    """`[T, 3]`: a number from each source that broke its rule, or 0."""


class _Particles(NamedTuple):
    state: Any
    ended: Array
    potential: Array


def run(
    key: Array,
    simulator: Simulator,
    first_action: Array,
    temperature: Array,
    discount: Array,
    horizon: int,
    size: int,
) -> Run:
    """Follows `size` particles that all begin with one action."""
    n_actions = simulator.n_actions
    action = jnp.arange(n_actions)

    def advance(carry: tuple[_Particles, Array], inputs: tuple) -> tuple[tuple, Run]:
        (particles, factor), (key, step) = carry, inputs
        noise, draw = jax.random.split(key)
        tried, weight = jax.vmap(simulator.try_all, (0, 0, None))(
            jax.random.split(noise, size), particles.state, step
        )
        # A particle that has stopped goes on as one candidate, whose weight does not change.
        over, stops = particles.ended[:, None], tried.ended | (step == horizon - 1)
        weight = jnp.where(step == 0, (action == first_action) & (weight != 0), weight)
        weight = jnp.where(over, action == 0, weight)
        counts = ~over & (weight != 0)
        reward = jnp.where(counts, tried.reward, 0)
        ahead = jnp.where(stops, tried.terminal_value, tried.guide)
        ahead = jnp.where(counts & (reward != -jnp.inf), ahead, 0)
        faults = jnp.stack(list(map(fault, (reward, ahead, weight), SOURCES.values())))

        potential = scale(factor * discount, ahead)
        gain = scale(factor, reward) + (
            potential - jnp.where(over, 0, particles.potential[:, None])
        )
        gains, prior = gain.ravel(), Prior(weight.ravel(), jnp.asarray(size, gain.dtype))
        growth = soft_value(gains, temperature, prior)
        share = soft_policy(gains, temperature, prior).probability
        crowding = (share.reshape(size, n_actions).sum(1) ** 2).sum()

        chosen = _resample(draw, share, size)
        survivors = jax.tree.map(
            lambda x: x[chosen // n_actions, chosen % n_actions],
            _Particles(tried.state, over | stops, finite_part(potential)),
        )
        # Once all have died there is nothing left to follow, or to find fault with.
        survivors = survivors._replace(ended=survivors.ended | (crowding == 0))
        effective = jnp.where(crowding > 0, 1 / crowding, 0)
        return (survivors, factor * discount), Run(growth, effective, faults)

    one = _Particles(simulator.start, jnp.array(False), jnp.zeros_like(temperature))
    particles = jax.tree.map(lambda x: jnp.broadcast_to(x, (size, *x.shape)), one)
    steps = jax.random.split(key, horizon), jnp.arange(horizon, dtype=jnp.int32)
    _, each = lax.scan(advance, (particles, jnp.ones_like(discount)), steps)
    return Run(each.q.sum(), each.effective_sample_size.min(), each.faults)


def fault(x: Array, rule: checks.Rule) -> Array:
    """The first entry that breaks the rule, or 0."""
    bad = ~rule.accepts(x).ravel()
    return jnp.where(bad.any(), x.ravel()[bad.argmax()], 0)


def _resample(key: Array, share: Array, size: int) -> Array:
    """One draw from each of `size` equal strata.

    A single offset for all strata would, under equal weights, give every particle the same action.
    """
    uniform = (jnp.arange(size) + jax.random.uniform(key, (size,), share.dtype)) / size
    chosen = InverseCDF.of(share[:, None, None]).draw(uniform[:, None], jnp.int32(0), 1, len(share))
    return jnp.maximum(chosen[:, 0], 0)
