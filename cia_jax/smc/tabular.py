"""A tabular model as a simulator, to check sampling against the exact backup."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ..model import checks
from ..model.inverse_cdf import InverseCDF
from ..model.mdp import MDP
from ..model.storage import Storage
from ..numerics.records import record, static
from ..planning.options import Options, batch_shape, options_of
from ..planning.problem import Problem
from ..planning.terms import terms_of


@record
class Tabular:
    """The `step` and `action_prior` that `plan` takes. States are numbers."""

    storage: Storage
    totals: Array
    reward: Array
    """`[A, S]`: −inf for a forbidden action."""
    outcome_reward: Array | None
    ends: Array
    """For each outcome, whether it is terminated or leads to a terminal state."""
    weight: Array
    widest: int = static()

    @jax.jit
    def step(self, key: Array, state: Array, action: Array) -> tuple[Array, Array, Array]:
        """Draws the next state, the reward and whether the episode ended.

        The reward is NaN for a state or an action that the model does not have.
        """
        first, stride, width = self.storage.find(state, action)
        uniform = jax.random.uniform(key, (1,), self.totals.dtype)
        slot = first + stride * InverseCDF(self.totals, self.widest).draw(
            uniform, first, stride, width
        )
        reward = self.reward[action, state]
        if self.outcome_reward is not None:
            reward += self.outcome_reward[slot[0]]
        n_actions, n_states = self.reward.shape
        exists = (state >= 0) & (state < n_states) & (action >= 0) & (action < n_actions)
        reward = jnp.where(exists, reward, jnp.nan)
        return self.storage.state_at(slot)[0], reward, self.ends[slot[0]]

    @jax.jit
    def action_prior(self, state: Array) -> Array:
        """`[A]`: the weights that the exact backup gives the actions."""
        return self.weight[:, state]

    def check(self, state: Any, n_actions: int) -> None:
        """Raises `ValueError` for a plan that would ask `step` for what does not exist."""
        if n_actions > len(self.reward):
            raise ValueError(f"n_actions is {n_actions}, but the model has {len(self.reward)}")
        if checks.is_known(state):
            checks.indices("state", state, self.storage.n_states, [])


def tabular(mdp: MDP, *, prior: str | None = None) -> Tabular:
    """A simulator of one model, with `prior` as for `solve` with the exact backup."""
    # The tables do not depend on the temperature, and 0 accepts probabilities however small.
    options = options_of(mdp, temperature=0, horizon=1, backup="exact", prior=prior)
    if shape := batch_shape(mdp, options):
        raise ValueError(f"mdp has batch shape {shape}, but a simulator takes one: use jax.vmap")
    return _tables(mdp, options)


@jax.jit
def _tables(mdp: MDP, options: Options) -> Tabular:
    problem = Problem.of(mdp, dataclasses.replace(options, temperature=options.temperature[None]))
    terms, storage = terms_of(problem), problem.storage
    dynamics = terms.dynamics
    chances = InverseCDF.of_outcomes(storage, dynamics.probability)
    ends = mdp.terminal[storage.slots()[1][:, None]]
    if dynamics.terminated is not None:
        ends |= storage.flatten(dynamics.terminated)
    share, count = (1 if part is None else part for part in (terms.prior.weight, terms.prior.count))
    weight = ((terms.allowed & ~terms.terminal).astype(terms.reward.dtype) * share / count).joined()
    return Tabular(
        storage,
        chances.totals,
        jnp.where(problem.valid, terms.reward.joined(), jnp.nan)[..., 0],
        None if terms.payoff is None else storage.flatten(terms.payoff)[:, 0],
        ends[:, 0],
        weight[..., 0],
        chances.widest,
    )
