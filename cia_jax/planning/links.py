"""A problem as a list of its outcomes, which are the links of a network. See `many_goals`.

Nothing here has an entry for each state and action, so a state with many actions widens no other.
"""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from ..numerics.failure import nan_unless_zero
from ..numerics.softmax import log_of, scale
from .problem import Problem
from .terms import terms_of


class Links(NamedTuple):
    """Arrays `[E]`, `[L, E]` or `[L, S]`, in the order of the model's constructor. L may be 1."""

    tail: Any
    head: Any
    action: Any
    terminated: Any
    probability: Any
    reward: Any
    weight: Any
    count: Any
    """With `weight`, the prior: see `bellman.Prior`."""
    temperature: Any
    """`[L, 1]`."""
    terminal: Any
    terminal_value: Any
    exits: Any
    linear: Any
    """Whether the numbers make the backup linear in z, where shapes alone could not tell."""

    @classmethod
    def of(cls, problem: Problem) -> Self:
        """From a problem with one axis of lanes."""
        mdp, storage, options = problem.mdp, problem.storage, problem.options
        tail, action, head = storage.listed()

        def of_outcomes(x: Array | None) -> Any:
            return None if x is None else x.reshape(len(x), -1)

        def of_actions(x: Array | None) -> Any:
            if x is None:
                return None
            return x.reshape(len(x), -1)[:, tail * x.shape[-1] + action % x.shape[-1]]

        probability, reward = of_outcomes(mdp.probability), of_actions(mdp.reward)
        if mdp.outcome_reward is not None:
            reward += of_outcomes(mdp.outcome_reward)
        count = terms_of(problem).prior.count if options.prior == "uniform" else None
        linear = (options.temperature > 0).all()
        if options.backup == "soft":
            linear &= ((probability == 0) | (probability == 1)).all()
            linear &= (options.exit_probability == 0).all()
            # Only at a probability of 1 is this backup linear, so it has no derivative in that.
            given = lax.stop_gradient(probability)
            probability = given + nan_unless_zero(jnp.array(False), probability - given)
        return cls(
            tail=tail,
            head=head,
            action=action,
            terminated=of_outcomes(mdp.terminated),
            probability=probability,
            reward=reward,
            weight=of_actions(mdp.action_prior),
            count=None if count is None else count.T,
            temperature=options.temperature[: 1 if problem.one_temperature else None, None],
            terminal=mdp.terminal,
            terminal_value=options.terminal_value,
            exits=None if mdp.exits is None else mdp.exits | mdp.terminal,
            linear=linear,
        )

    @property
    def log_weight(self) -> Array:
        """`[L, E]`: `log(p w) + r/β`, the log of what each link multiplies z by."""
        log = scale(1 / self.temperature, self.reward) + log_of(self.probability)
        log = log if self.weight is None else log + log_of(self.weight)
        return log if self.count is None else log - jnp.log(self.count)[:, self.tail]

    @property
    def log_prize(self) -> Array:
        """`[L, S]`: the log of z where an episode stops."""
        if self.terminal_value is None:
            return jnp.zeros_like(self.terminal[:1], self.temperature.dtype)
        return scale(1 / self.temperature, self.terminal_value)
