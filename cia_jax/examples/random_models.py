"""Seeded random models, for tests and benchmarks."""

import math

import numpy as np

from ..model.mdp import MDP
from ..model.memory import require_memory


def random_mdp(
    n_states: int = 25,
    n_actions: int = 4,
    *,
    n_outcomes: int | None = None,
    batch: int | tuple[int, ...] = (),
    seed: int = 0,
) -> MDP:
    """Standard normal rewards, and rows of probabilities drawn uniformly from the simplex.

    The model is dense, or with `n_outcomes` has that many random successors for each action.
    `batch` gives leading axes of models, which share their successors.
    """
    batch = (batch,) if isinstance(batch, int) else batch
    shape = (*batch, n_states, n_actions, n_states if n_outcomes is None else n_outcomes)
    if min(shape) < 1:
        raise ValueError(f"every size must be at least 1, but the probabilities would be {shape}")
    require_memory(math.prod(shape) * 16, f"a random model of shape {shape}")
    rng = np.random.default_rng(seed)
    probability = rng.dirichlet(np.ones(shape[-1]), shape[:-1])
    reward = rng.standard_normal(shape[:-1])
    if n_outcomes is None:
        return MDP.from_dense(probability, reward)
    return MDP.from_successors(rng.integers(n_states, size=shape[-3:]), probability, reward)
