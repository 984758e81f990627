"""Bus engine replacement, after Rust (1987), Econometrica 55(5)."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ..model.mdp import MDP
from ..model.memory import require_memory

BUS_ACTIONS = ("keep", "replace")
BUS_FEATURES = ("replacement_cost", "mileage_cost")
BUS_COSTS = (10.075, 2.293)


def bus_features(n_states: int = 90) -> np.ndarray:
    """`[S, 2, 2]`: the reward is `bus_features() @ [replacement_cost, mileage_cost]`."""
    features = np.zeros((n_states, 2, 2))
    features[:, 1, 0] = -1
    features[:, 0, 1] = -0.001 * np.arange(n_states)
    return features


def bus(
    replacement_cost: ArrayLike = BUS_COSTS[0],
    mileage_cost: ArrayLike = BUS_COSTS[1],
    *,
    increments: ArrayLike | Sequence[float] = (0.3919, 0.5953, 0.0128),
    n_states: int = 90,
) -> MDP:
    """Keep an engine (action 0) or replace it (action 1). Plan with discount 0.9999.

    The state is the mileage x, which rises by j with probability `increments[j]`. Keeping pays
    −0.001 · `mileage_cost` · x. Replacing pays −`replacement_cost` and moves on from 0. The costs
    and increments may be traced, and the costs may have batch axes. The defaults are Rust's
    estimates for his group 4.
    """
    if n_states < 1:
        raise ValueError(f"n_states must be at least 1, not {n_states}")
    require_memory(n_states * 128, f"a bus model of {n_states:,} states")
    # NumPy where it can be: each eager JAX operation would compile.
    leaves = jax.tree.leaves((replacement_cost, mileage_cost, increments))
    xp = jnp if any(isinstance(leaf, jax.Array) for leaf in leaves) else np
    shares = xp.asarray(increments)
    mileage = np.arange(n_states)
    after_action = np.stack([mileage, np.zeros_like(mileage)], axis=1)
    next_state = np.minimum(after_action[..., None] + np.arange(len(shares)), n_states - 1)
    costs = xp.stack(xp.broadcast_arrays(replacement_cost, mileage_cost), axis=-1)
    reward = (bus_features(n_states) * costs[..., None, None, :]).sum(axis=-1)
    probability = xp.broadcast_to(shares, next_state.shape)
    return MDP.from_successors(next_state, probability, reward, initial=1.0 * (mileage == 0))
