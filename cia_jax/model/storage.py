"""Moving numbers between states, actions and outcomes, whichever way a model is stored.

Arrays here end in a lane axis L, with one lane for each member of the batch, or 1 when every lane
shares them. With lanes last, a gather reads whole rows. `Storage` is the interface, and `dense`,
`sparse` and `rows` are behind it.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..numerics.control_flow import unfused
from ..numerics.pieces import Pieces, where
from ..numerics.primitives import linear_map
from ..numerics.records import record, static
from ..numerics.tables import read_row
from .schedule import Schedule

T = TypeVar("T")

Lanes = Array
"""One number for each lane: `[L]`."""
States = Array
"""One number for each state: `[S, L]`."""
Actions = Pieces
"""One number for each action and state: `[A, S, L]`."""
Outcomes = Pieces
"""One number for each outcome: groups of rows `[K, a, s, L]`. Reducing them keeps the groups."""

# Past these counts, unrolling costs more in compilation than it saves.
UNROLLED_ACTIONS = 12
UNROLLED_TERMS = 48


def take(x: Array, *index: Array) -> Array:
    """`x[index]` without bounds checks, since tables are checked when a model is built."""
    return x.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def pick(table: Array, row: Array) -> Array:
    """`table[row[n, l], l]` for a table `[rows, 1]`, or one with no fewer lanes than `row`."""
    return table.at[row, jnp.arange(min(table.shape[1], row.shape[-1]))].get(mode="clip")


@record
class Storage:
    """A model's shape without its numbers. The defaults suit one block of outcomes."""

    n_states: int = static()
    n_actions: int = static()
    schedule: Schedule | None = dataclasses.field(default=None, kw_only=True)
    unrolled: bool = static(default=False, kw_only=True)
    """Whether to write short axes out term by term: quicker to run, and slower to compile."""
    large: bool = static(default=False, kw_only=True)
    """Whether that pays inside loops, even if not outside them."""

    gathers: ClassVar[bool] = True
    """Whether a backup gathers a few next states. If not, it is a product of matrices."""

    # What each kind of storage must say.

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """The shape `[K, a, s]` of each block of outcomes."""
        raise NotImplementedError

    def next_state(self) -> Outcomes:
        """The state that each outcome leads to, with no lane axis."""
        raise NotImplementedError

    def at_next_state(self, x: States) -> Outcomes:
        """`x[next_state]`."""
        raise NotImplementedError

    def into_states(self, x: Outcomes) -> States:
        """The transpose of `at_next_state`: the sum over the outcomes that lead to each state."""
        raise NotImplementedError

    def matrix(self, weights: Outcomes) -> Array:
        """`[L, S, S]`: the sum of the weights from each state to each state."""
        raise NotImplementedError

    @property
    def widest(self) -> int:
        """The most outcomes that one action has."""
        return max(shape[0] for shape in self.shapes)

    # From arrays as users give them, with lanes first.

    def per_lane(self, x: Array) -> Lanes:
        """From `[L]`."""
        return x

    def per_state(self, x: Array) -> States:
        """From `[L, S]` or `[L, 1]`."""
        return x.T

    def from_table(self, table: Array, step: Array, lanes: int) -> States:
        """`per_state` for one step of `[L, T, S]`, in so many lanes."""
        return read_row(table, step, lanes)

    def per_action(self, x: Array, step: Array | None = None) -> Actions:
        """From `[L, S, A]` or `[L, S, 1]`. With `step`, from that step of `[L, T, S, A]`."""
        x = x if step is None else x[:, step]
        return self.split_actions(jnp.broadcast_to(x.T, (self.n_actions, self.n_states, len(x))))

    def per_outcome(self, x: Array) -> Outcomes:
        """From `[L, ...]`, in the order of the model's constructor. Padding holds 0."""
        return self.split_outcomes([x.T])

    # Between states, actions and outcomes.

    def at_rows(self, x: States) -> States:
        """`x` at the states that act, which are all of them unless some were chosen."""
        return x

    def at_state(self, x: States) -> Any:
        """`x` at the state that acts, to broadcast against `Outcomes`."""
        return self.at_rows(x)

    def at_action(self, x: Actions) -> Pieces:
        """`x` at the action that is taken, to broadcast against `Outcomes`."""
        return x

    def by_action(self, reduced: Pieces, empty: float) -> Actions:
        """From `Outcomes` that have been reduced. An action with no outcome gets `empty`."""
        return reduced

    def differences(self, x: States) -> Outcomes:
        """`x[next_state] − x[state]`."""
        return self.at_next_state(x) - self.at_state(x)

    def add_up(self, terms: Outcomes) -> Actions:
        """The sum over each action's outcomes."""
        if self.large and not self.unrolled:
            # XLA's library of reductions is slow along a short axis.
            terms = Pieces(Pieces.of(x, len(x) <= 8) for x in terms.joined().parts)
        return self.by_action(terms.sum(), 0)

    def dot(self, weights: Outcomes, x: Outcomes, each: Callable = lambda term: term) -> Actions:
        """`Σ each(weight · x)` over an action's outcomes, for a finite `x`. `each` rounds."""
        return self.add_up(each(weights * x))

    def average(self, weights: Outcomes, x: States) -> Actions:
        """`Σ weight · x[next_state]`. It is linear in `x`, which may hold −inf."""
        return linear_map(_average, _spread, (self, weights), x)

    def spread(self, weights: Outcomes, mass: Actions) -> States:
        """The transpose of `average`."""
        return self.into_states(where(weights == 0, 0, weights * self.at_action(mass)))

    # Unrolling.

    def split_actions(self, x: Array) -> Actions:
        """From a plain array `[A, S, L]`."""
        return Pieces.of(x, self.unrolled and len(x) <= UNROLLED_ACTIONS)

    def split_outcomes(self, blocks: list[Array]) -> Outcomes:
        """From plain blocks `[K, a, s, L]`."""
        (block,) = blocks
        if self.unrolled and self.n_actions <= UNROLLED_ACTIONS:
            blocks = [block[:, a : a + 1] for a in range(self.n_actions)]
        short = (
            self.unrolled and self.gathers and len(block) <= min(16, UNROLLED_TERMS // len(blocks))
        )
        return Pieces(Pieces.of(group, short) for group in blocks)

    def blocks(self, x: Outcomes) -> list[Array]:
        """The inverse of `split_outcomes`."""
        return [jnp.concatenate(x.joined().parts, axis=1)]

    def for_loops(self, tree: T) -> T:
        """`tree`, which holds this storage, `Actions` and `Outcomes`, unrolled if it is large."""
        if self.unrolled or not self.large:
            return tree
        unrolled = dataclasses.replace(self, unrolled=True)

        def cut(x: Any) -> Any:
            if is_outcomes(x):
                return unrolled.split_outcomes(self.blocks(x))
            if isinstance(x, Pieces):
                return unrolled.split_actions(x.joined())
            return unrolled if isinstance(x, Storage) else x

        return jax.tree.map(cut, tree, is_leaf=lambda x: isinstance(x, Pieces | Storage))

    @property
    def by_term(self) -> bool:
        """Whether each outcome of each action is a piece of its own."""
        return False

    def as_actions(self, x: Outcomes) -> Actions:
        """Outcomes that are held `by_term`, as if each were an action."""
        return Pieces(piece[0] for piece in jax.tree.leaves(x))

    # Outcomes as one list, whose places are called slots.

    def flatten(self, x: Outcomes) -> Array:
        """`[slots, L]`."""
        return Pieces(block.reshape(-1, block.shape[-1]) for block in self.blocks(x)).joined()

    def slots(self) -> tuple[Array, Array]:
        """Each slot's `action · S + state`, and its next state."""
        (shape,) = self.shapes
        pair = jnp.arange(shape[1] * shape[2], dtype=jnp.int32).reshape(shape[1:])
        to = self.blocks(self.next_state())[0]
        return jnp.broadcast_to(pair, shape).ravel(), jnp.broadcast_to(to, shape).ravel()

    def state_at(self, slot: Array) -> Array:
        """The next state of each of these slots."""
        return self.slots()[1].at[slot].get(mode="clip")

    def find(self, state: Array, action: Array) -> tuple[Array, Any, Any]:
        """The first slot of a pair's outcomes, the stride between them, and their number."""
        ((width, n_actions, n_states),) = self.shapes
        return action * n_states + state, n_actions * n_states, width

    # Outcomes in the flat order of the model's constructor.

    def listed(self, xp: Any = jnp) -> tuple[Any, Any, Any]:
        """Each outcome's state, action and next state, as arrays of JAX or of NumPy."""
        state, action, outcome = xp.indices((self.n_states, self.n_actions, self.widest), np.int32)
        return state.ravel(), action.ravel(), outcome.ravel()

    def sources(self, state: Array, action: Array) -> Array:
        """`[K, ...]`: the place of each outcome of some pairs, or −1 for padding."""
        return (state * self.n_actions + action) * self.widest + self._depths(state, action)

    def _depths(self, *index: Array) -> Array:
        rank = max(x.ndim for x in index)
        return jnp.arange(self.widest, dtype=jnp.int32).reshape(-1, *[1] * rank)

    def outcomes_of(self, state: Array) -> tuple[Array, Array]:
        """The next state of each outcome `[K, A, R]` of the states `[R]`, and where it was given.

        That is its flat place in the order of the model's constructor, or −1 for padding.
        """
        source = self.sources(state, jnp.arange(self.n_actions, dtype=jnp.int32)[:, None])
        return jnp.broadcast_to(self._depths(source[0]), source.shape), source


def by_state(x: Actions) -> Array:
    """`[S·A, L]`: a row for a table, in the order that users see."""

    def interleaved(*parts: Array) -> Array:
        whole = jnp.concatenate([part.swapaxes(0, 1) for part in parts], 1)
        return whole.reshape(-1, whole.shape[-1])

    # Fused with a concatenation, arithmetic is done one number at a time.
    return interleaved(*x.parts) if len(x.parts) == 1 else unfused(interleaved, *x.parts)


def is_outcomes(x: Any) -> bool:
    """Whether `x` is `Outcomes`, and not `Actions` or a plain array."""
    return isinstance(x, Pieces) and isinstance(x.parts[0], Pieces)


def _average(constants: tuple[Storage, Outcomes], x: States) -> Actions:
    storage, weights = constants
    return storage.add_up(where(weights == 0, 0, weights * storage.at_next_state(x)))


def _spread(constants: tuple[Storage, Outcomes], mass: Actions) -> States:
    storage, weights = constants
    return storage.spread(weights, mass)
