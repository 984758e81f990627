"""Storage for a few chosen rows of a batch, so that a backup is worked out there alone.

A row is one state in one lane, such as where an episode is or where a choice was observed. Each row
becomes a lane of its own, in which state 0 acts and every outcome leads to a further state of its
own. The `per_` methods read the model's arrays, and any table of values, at just those places.
"""

import functools
import math
from typing import Self

import jax.numpy as jnp
from jax import Array

from ..numerics.records import record
from .storage import Actions, Lanes, Outcomes, States, Storage, take

# Rows are read at random, and so cost this many times as much as those of a whole table.
_COST = 3
# A product of matrices takes this many outcomes in the time that a gather takes one.
_PRODUCT_SPEED = 8


def rows_pay(storage: Storage, n_rows: int, n_tables: float) -> bool:
    """Whether so many rows cost less than backing up every state, so many times."""
    whole = (
        n_tables * sum(map(math.prod, storage.shapes)) / (1 if storage.gathers else _PRODUCT_SPEED)
    )
    return 0 < _COST * n_rows * storage.widest * storage.n_actions <= whole


@record
class Rows(Storage):
    """R rows. `States` are `[1 + K·A, R]` and, at the state that acts, `[1, R]`."""

    lane: Array
    """`[R]`."""
    states: Array
    """`[1 + K·A, R]`: each row's own state, and then the next state of each of its outcomes."""
    source: Array
    """`[K, A, 1, R]`: each outcome's flat place in the model's arrays, or −1 for padding."""

    @classmethod
    def of(cls, storage: Storage, lane: Array, state: Array) -> Self:
        """The rows `[R]` of a model's storage."""
        state = state.astype(jnp.int32)
        next_state, source = storage.outcomes_of(state)
        states, source = (
            jnp.concatenate([state[None], next_state.reshape(-1, len(state))]),
            source[:, :, None],
        )
        return cls(len(states), storage.n_actions, lane, states, source)

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [self.source.shape[:3]]

    def _read(self, x: Array, *index: Array) -> Array:
        """`x[lane, *index]`, in which an axis of length 1 is shared."""
        places = zip((self.lane, *index), x.shape, strict=False)
        index = tuple(at if length > 1 else jnp.zeros_like(at) for at, length in places)
        if x.size >= 2**31:
            return take(x, *index)
        # With several index arrays, XLA would first write them all out side by side.
        strides = [math.prod(x.shape[axis + 1 :]) for axis in range(x.ndim)]
        return take(x.ravel(), functools.reduce(jnp.add, map(jnp.multiply, index, strides)))

    def per_lane(self, x: Array) -> Lanes:
        return self._read(x) if len(x) > 1 else x

    def per_state(self, x: Array) -> States:
        return self._read(x, self._states_of(x))

    def from_table(self, table: Array, step: Array, lanes: int) -> States:
        return self._read(table, step, self._states_of(table))

    def _states_of(self, x: Array) -> Array:
        return self.states if x.shape[-1] > 1 else self.states[:1]

    def per_action(self, x: Array, step: Array | None = None) -> Actions:
        index = self.states[0], jnp.arange(self.n_actions, dtype=jnp.int32)[:, None, None]
        return self.split_actions(
            self._read(x, *index) if step is None else self._read(x, step, *index)
        )

    def per_outcome(self, x: Array) -> Outcomes:
        entries = self._read(x.reshape(len(x), -1), jnp.maximum(self.source, 0))
        return self.split_outcomes([jnp.where(self.source < 0, jnp.zeros_like(entries), entries)])

    def at_rows(self, x: States) -> States:
        return x[:1]

    def at_next_state(self, x: States) -> Outcomes:
        return self.split_outcomes([x[1:].reshape(*self.shapes[0], -1)])

    def into_states(self, x: Outcomes) -> States:
        return jnp.pad(self.flatten(x), ((1, 0), (0, 0)))
