"""Storage for a model in which any state may follow any other."""

import functools
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from ..numerics.pieces import Pieces
from ..numerics.records import record
from .storage import Actions, Outcomes, States, Storage


@record
class Dense(Storage):
    """Outcome k of every action leads to state k."""

    gathers: ClassVar[bool] = False

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [(self.n_states, self.n_actions, self.n_states)]

    def next_state(self) -> Outcomes:
        return self.at_next_state(jnp.arange(self.n_states, dtype=jnp.int32))

    def at_next_state(self, x: States) -> Outcomes:
        groups = self.split_actions(jnp.arange(self.n_actions)).parts
        return Pieces(Pieces([x[:, None, None]]) for _ in groups)

    def into_states(self, x: Outcomes) -> States:
        return functools.reduce(jnp.add, [group.sum((1, 2)) for group in jax.tree.leaves(x)])

    def matrix(self, weights: Outcomes) -> Array:
        return functools.reduce(jnp.add, [group.sum(1).T for group in jax.tree.leaves(weights)])

    def state_at(self, slot: Array) -> Array:
        return slot // (self.n_states * self.n_actions)

    def dot(self, weights: Outcomes, x: Outcomes, each: Callable = lambda term: term) -> Actions:
        w, y = (jax.tree.leaves(table)[0] for table in (weights, x))
        if w.shape[-1] > 1 or y.shape[1] >= w.shape[1]:
            return super().dot(weights, x, each)
        # Lanes share the weights and actions share `x`, so no table of all four axes is needed.
        return Pieces([jnp.einsum("tas,tsl->asl", w[..., 0], y[:, 0], precision="highest")])
