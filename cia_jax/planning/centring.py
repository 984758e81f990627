"""Keeping the digits that decide a policy, by backing up values less an offset.

A value of 100,000 leaves float32 no room for a difference of 0.001 between two actions. So values
are held as `offset + relative`, and the offsets are moved into the rewards. This is reward shaping:
the large parts cancel once, here, and the Bellman equations then hold for the relative values.
"""

from dataclasses import replace

import jax.numpy as jnp

from ..bellman import Terms
from ..model.storage import Outcomes, States
from ..numerics.compensated import rounded
from ..numerics.pieces import where
from ..numerics.softmax import discounted, finite_part
from .terms import added


def centred(terms: Terms, ahead: States, here: States | None = None) -> Terms:
    """The terms that take `V' − ahead` to `V − here`.

    Offsets are `[1, L]` or `[S, L]`. Without `here`, it is `ahead` on both sides.
    """
    dynamics, storage = terms.dynamics, terms.dynamics.storage
    gain, per_state, own = rise(terms, ahead), len(ahead) > 1, storage.at_rows(ahead)
    # What is left after cancelling is as small as a rounding. With an offset for each state it must
    # be the same in every program, or the policy would not be the one that was solved.
    once = rounded if per_state else lambda x: x
    base = once(discounted(terms.discount, own))
    reward = terms.reward - (once(terms.exit_probability * own) if here is None else here - base)
    payoff = terms.payoff
    if terms.averages:
        reward -= once(dynamics.shortfall * base)
        if gain is not None:
            reward += storage.dot(dynamics.onward, gain, once)
    else:
        if dynamics.terminated is not None:
            lost = -once(discounted(terms.discount, storage.at_state(ahead)))
            gain = where(dynamics.terminated, lost, 0 if gain is None else gain)
        payoff = added(payoff, gain)
        if terms.exact and per_state:
            # The reward joins in too, so that all cancels before a small value is added.
            payoff = added(payoff, storage.at_action(finite_part(reward)))
            reward = where(reward == -jnp.inf, reward, 0)
        if terms.risk is not None:
            reward += once(dynamics.excess * base)
    terminal_value = terms.terminal_value - (own if here is None else here)
    return replace(terms, reward=reward, payoff=payoff, terminal_value=terminal_value)


def rise(terms: Terms, offset: States) -> Outcomes | None:
    """`γ (offset(s') − offset(s))`, or None if all states have one offset."""
    if len(offset) == 1:
        return None
    return rounded(discounted(terms.discount, terms.dynamics.storage.differences(offset)))
