"""Moving numbers between states, actions and outcomes. No other code knows how they are stored.

Arrays here end in a lane axis L, one lane for each member of the batch, or 1 when every lane
shares them. With lanes last, a gather reads whole rows.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..numerics.pieces import Pieces, each, largest, split, total
from ..numerics.primitives import linear_map
from ..numerics.records import record, static
from .layout import PADDING, Layout, from_table, of_pairs
from .schedule import Schedule

T = TypeVar("T")

Actions = Pieces
"""One number for each state and action: pieces `[a, S, L]` of the action axis."""

Outcomes = list[Pieces]
"""One number for each outcome: groups of rows, each as pieces `[k, a, rows, L]`."""

# Past these counts, unrolling costs more in compilation than it saves.
UNROLLED_ACTIONS = 12
UNROLLED_TERMS = 48


def take(x: Array, index: Array) -> Array:
    """`x[index]` without bounds checks, since tables are checked when a model is built."""
    return x.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


@record
class Storage:
    """A model's shape without its numbers. A layout of None means dense."""

    layout: Layout | None
    n_states: int = static()
    n_actions: int = static()
    unrolled: bool = static(default=False)
    """Whether to write short axes out term by term: quicker to run, and slower to compile."""
    large: bool = static(default=False)
    """Whether that pays inside loops, even if not outside them."""
    schedule: Schedule | None = None
    rows: Array | None = None
    """`[R]`: the states that act, if `only` has chosen some. Next states may still be any."""
    first_row: Array | None = None
    """Given if `rows` count up from it, so that tables can be sliced and need no gather."""

    def split_actions(self, x: Array) -> Actions:
        """Cuts `[A, S, L]` into pieces."""
        return split(x, self.unrolled and len(x) <= UNROLLED_ACTIONS)

    @property
    def by_term(self) -> bool:
        """Whether `Outcomes` has a group for each action, and in it a piece for each outcome."""
        pieces = jax.tree.leaves(self.next_state())
        sparse = self.layout is not None and self.layout.place is None
        return sparse and all(piece.shape[:2] == (1, 1) for piece in pieces)

    def for_loops(self, tree: T) -> T:
        """`tree`, which holds this storage, `Actions` and `Outcomes`, unrolled if it is large."""
        if self.unrolled or not self.large:
            return tree
        unrolled = dataclasses.replace(self, unrolled=True)

        def cut(x: Any) -> Any:
            if not isinstance(x, list):
                return unrolled if isinstance(x, Storage) else x
            return (
                unrolled._split(self.join(x)) if _is_outcomes(x) else unrolled.split_actions(x[0])
            )

        return jax.tree.map(cut, tree, is_leaf=lambda x: isinstance(x, list | Storage))

    def per_action(self, x: Array) -> Actions:
        """Regroups `[L, S, A]` or `[L, S, 1]`."""
        return self.split_actions(jnp.broadcast_to(x.T, (self.n_actions, self.n_states, len(x))))

    def arrange(self, x: Array) -> Outcomes:
        """Regroups `[L, ...]`, in the order of the model's constructor. Padding holds 0."""
        if self.layout is None or self.layout.edge is None:
            return self._split([x.T])
        return self._split([_padded(x.T, edge) for edge in self.layout.edge])

    def at_next_state(self, x: Array) -> Outcomes:
        """`x[next_state]` for `x` of shape `[S, L]`."""
        if self.layout is None:
            return [[x[:, None, None]] for _ in self.split_actions(jnp.arange(self.n_actions))]
        flat = self._linear(_gather, _gather_transposed, self, [x])
        return jax.tree.unflatten(jax.tree.structure(self.next_state()), flat)

    def at_state(self, x: Array) -> list[Array]:
        """For each group, `x` at the state that acts."""
        x = self.at_rows(x)
        if self.layout is None or self.layout.pair is None or len(x) == 1:
            return [x] * len(self.next_state())
        return [take(x, pair % len(x)) for pair in self.layout.pair]

    def at_rows(self, x: Array) -> Array:
        """`x` `[..., S, L]` at the states that act."""
        if self.rows is None or x.shape[-2] == 1:
            return x
        return self._chosen(x, -2)

    def _chosen(self, x: Array, axis: int) -> Array:
        assert self.rows is not None
        if self.first_row is None:
            return jnp.take(x, self.rows, axis, mode="clip")
        return jax.lax.dynamic_slice_in_dim(x, self.first_row, len(self.rows), axis)

    def at_action(self, x: Actions) -> list[Array]:
        """For each group, `x` at the action that is taken."""
        return x if self.layout is None or self.layout.pair is None else _sort_transposed(self, x)

    def only(self, rows: Array, tree: T, first_row: Array | None = None) -> T:
        """`tree`, which holds this sparse storage and its arrays, for a few states `[R]` alone."""
        assert self.layout is not None
        chosen = dataclasses.replace(self, rows=rows, first_row=first_row)
        kept: list[Array] = []
        if self.layout.place is None:
            blocks = [chosen._chosen(self.layout.next_state[0], -1)]
            layout = dataclasses.replace(self.layout, next_state=blocks)
        else:
            layout, kept = of_pairs(self.layout, chosen._chosen(self.layout.place, -1))
        chosen = dataclasses.replace(chosen, layout=layout)

        def cut(x: Any) -> Any:
            if isinstance(x, list):
                return [[piece[:, :, at] for piece in xs] for xs, at in zip(x, kept, strict=True)]
            return chosen if isinstance(x, Storage) else chosen.at_rows(x) if x.ndim > 1 else x

        def is_leaf(x: Any) -> bool:
            return isinstance(x, Storage) or (bool(kept) and _is_outcomes(x))

        return jax.tree.map(cut, tree, is_leaf=is_leaf)

    def into_states(self, x: Outcomes) -> Array:
        """`[S, L]`: the sum of `x` over the outcomes that lead to each state."""
        if self.layout is None:
            return functools.reduce(jnp.add, [piece.sum((1, 2)) for (piece,) in x])
        return _gather_transposed(self, jax.tree.leaves(x))[0]

    def slots(self) -> tuple[Array, Array]:
        """Each outcome's `action · S + state` and its next state, in the order of `flatten`."""
        pairs = jnp.arange(self.n_actions * self.n_states, dtype=jnp.int32)
        pairs = pairs.reshape(1, self.n_actions, self.n_states)
        if self.layout is None:
            blocks, owners = [jnp.arange(self.n_states, dtype=jnp.int32)[:, None, None]], [pairs]
        else:
            blocks, owners = self.layout.next_state, self.layout.pair or [pairs]
        both = [jnp.broadcast_arrays(*x) for x in zip(owners, blocks, strict=True)]
        pair, next_state = (jnp.concatenate([x[i].ravel() for x in both]) for i in (0, 1))
        return pair, next_state

    def differences(self, x: Array) -> Outcomes:
        """`x[next_state] − x[state]`."""
        groups = zip(self.at_next_state(x), self.at_state(x), strict=True)
        return [[there - here for there in group] for group, here in groups]

    def next_state(self) -> Outcomes:
        """The index tables, which have no lane axis."""
        if self.layout is None:
            states = jnp.arange(self.n_states, dtype=jnp.int32)[:, None, None]
            return [[states] for _ in self.split_actions(jnp.arange(self.n_actions))]
        return self._split(self.layout.next_state)

    def by_action(self, groups: list[Array], empty: float) -> Actions:
        """Sorts one result for each row of each group. Actions with no outcome get `empty`."""
        if self.layout is None or self.layout.place is None:
            return groups
        lanes = max(group.shape[-1] for group in groups)
        groups = [jnp.broadcast_to(group, (*group.shape[:-1], lanes)) for group in groups]
        places, end = self.split_actions(self.layout.place), sum(g.shape[1] for g in groups)
        found = self._linear(_sort, _sort_transposed, self, groups)
        return each(lambda x, place: jnp.where(place[..., None] == end, empty, x), found, places)

    def add_up(self, terms: Outcomes) -> Actions:
        """The sum over each action's outcomes."""
        if self.large and not self.unrolled:
            # XLA's library of reductions is slow along a short axis.
            terms = [split(block, len(block) <= 8) for (block,) in terms]
        return self.by_action([total(group) for group in terms], 0)

    def dot(self, weights: Outcomes, x: Outcomes, term: Callable = jnp.multiply) -> Actions:
        """`Σ weight · x` over each action's outcomes, for a finite `x`.

        `term` multiplies the two, unless a matrix product does it all.
        """
        w, y = weights[0][0], x[0][0]
        if self.layout is not None or w.shape[-1] > 1 or y.shape[1] >= w.shape[1]:
            return self.add_up(jax.tree.map(term, weights, x))
        # Lanes share the weights and actions share `x`, so no table of all four axes is needed.
        return [jnp.einsum("tas,tsl->asl", w[..., 0], y[:, 0], precision="highest")]

    def average(self, weights: Outcomes, x: Array) -> Actions:
        """`Σ weight · x[next_state]`, where a sparse `x` may hold −inf. It is linear in `x`."""
        if self.layout is None:
            return [total([w * x[:, None, None]]) for (w,) in weights]
        return self._linear(_average, _average_transposed, (self, weights), [x])

    def sent(self, weights: Outcomes, mass: Actions, to: Array) -> Array:
        """`to` plus the transpose of `average`, for the few rows of `only`. It adds in place."""
        assert self.layout is not None
        groups = zip(weights, self.at_action(mass), strict=True)
        flows = [[jnp.where(w == 0, 0, w * x) for w in group] for group, x in groups]
        if self.layout.place is not None and self.layout.pair is not None:
            # A block may keep rows that are not among the chosen, and those send nothing.
            sizes = np.cumsum([0, *(pair.size for pair in self.layout.pair)])
            for i, pair in enumerate(self.layout.pair):
                real = self.layout.place.ravel()[pair] == sizes[i] + np.arange(pair.size)
                flows[i] = [jnp.where(real[..., None], x, 0) for x in flows[i]]
        for index, flow in zip(*map(jax.tree.leaves, (self.next_state(), flows)), strict=True):
            to = to.at[index].add(flow, mode="promise_in_bounds", wrap_negative_indices=False)
        return to

    def follow(self, preference: Actions, weights: Outcomes) -> Callable[[Array], Array]:
        """`average` under each state's preferred action, which gathers A times less.

        For one lane, and outcomes that are held `by_term`.
        """
        best = largest(preference)
        rows, shares = self.next_state()[0], weights[0]
        for wish, to, weight in list(zip(preference, self.next_state(), weights, strict=True))[1:]:
            chosen = wish == best
            rows = [jnp.where(chosen[..., 0], *x) for x in zip(to, rows, strict=True)]
            shares = [jnp.where(chosen, *x) for x in zip(weight, shares, strict=True)]
        return lambda x: total(each(lambda w, row: w[0] * take(x, row[0]), shares, rows))

    def matrix(self, weights: Outcomes) -> Array:
        """`[L, S, S]`: the sum of the weights from each state to each state."""
        if self.layout is None:
            return functools.reduce(jnp.add, [piece.sum(1).T for (piece,) in weights])

        def spread(weight: Array, to: Array) -> Array:
            """`[L, rows, S]`, from outcomes `[width, rows, L]`, each compared with every state."""
            weight, to = jnp.moveaxis(weight, -1, 1)[..., None], to[:, None, :, None]
            pieces = zip(*(split(x, len(x) <= UNROLLED_TERMS) for x in (weight, to)), strict=True)
            states = jnp.arange(self.n_states, dtype=to.dtype)
            return total([jnp.where(to == states, weight, 0) for weight, to in pieces])

        blocks = zip(self.join(weights), self.layout.next_state, strict=True)
        rows = [
            spread(w.reshape(-1, *w.shape[2:]), to.reshape(-1, to.shape[2])) for w, to in blocks
        ]
        if self.layout.place is None:
            return rows[0]
        rows.append(jnp.zeros_like(rows[0][:, :1]))
        return jnp.concatenate(rows, 1)[:, self.layout.place].sum(1)

    def flatten(self, x: Outcomes) -> Array:
        """Lists every outcome, `[slots, L]`, in the order that `find` and predecessors use."""
        return self.flatten_blocks(self.join(x))

    def flatten_blocks(self, blocks: list[Array]) -> Array:
        """`flatten` for the result of `join`."""
        return _concatenate([block.reshape(-1, block.shape[-1]) for block in blocks])

    def join(self, x: Outcomes) -> list[Array]:
        """Puts the pieces back into their blocks."""
        groups = [_concatenate(group) for group in x]
        if self.layout is None or self.layout.place is None:
            return [jnp.concatenate(groups, axis=1)]
        return groups

    def find(self, state: Array, action: Array) -> tuple[Array, Array, Array]:
        """The first slot of a pair's outcomes, the stride between them, and their number."""
        shapes: list[tuple[int, ...]] = [(self.n_states, self.n_actions, self.n_states)]
        row = action * self.n_states + state
        if self.layout is not None:
            shapes = [block.shape for block in self.layout.next_state]
            row = row if self.layout.place is None else self.layout.place[action, state]
        first, stride, width = (jnp.zeros_like(row),) * 3
        slots_before = rows_before = 0
        for k, a, s in shapes:
            inside = row >= rows_before
            first = jnp.where(inside, slots_before + row - rows_before, first)
            stride, width = jnp.where(inside, a * s, stride), jnp.where(inside, k, width)
            slots_before, rows_before = slots_before + k * a * s, rows_before + a * s
        return first, stride, width

    def around(self, state: Array) -> tuple["Storage", Array, Array]:
        """A small model in which every state acts as `state[r]` does, for layouts of one block.

        Returns its storage; the state `[R, S']` for which each of its states stands, the first
        being `state[r]`; and each outcome's flat place `[R, A, K]` in the model, or −1.
        """
        assert self.layout is not None
        (block,) = self.layout.next_state
        row = np.arange(block.size // self.n_states).reshape(block.shape[1::-1])
        table = np.broadcast_to(1 + row, (1 + row.size, *row.shape))
        states = jnp.column_stack([state, block.T[state].reshape(len(state), -1)])
        edge = self.layout.edge
        places = state[:, None, None] * row.size + row if edge is None else edge[0].T[state]
        return Storage(from_table(table), len(table), self.n_actions), states, places

    def _linear(self, forward: Callable, transpose: Callable, constants: Any, x: list) -> Any:
        # The table of predecessors is for all states. A few rows are transposed by JAX's scatter.
        if self.rows is not None:
            return forward(constants, x)
        return linear_map(forward, transpose, constants, x)

    def _split(self, blocks: list[Array]) -> Outcomes:
        if not self.unrolled:
            return [[block] for block in blocks]
        ragged = self.layout is not None and self.layout.place is not None
        if not ragged and self.n_actions <= UNROLLED_ACTIONS:
            blocks = [blocks[0][:, a : a + 1] for a in range(self.n_actions)]
        widest = (
            0 if self.layout is None else 8 if ragged else min(16, UNROLLED_TERMS // len(blocks))
        )
        return [split(block, len(block) <= widest) for block in blocks]


def _is_outcomes(x: Any) -> bool:
    return isinstance(x, list) and isinstance(x[0], list)


def _concatenate(parts: list[Array], last: float | None = None) -> Array:
    """Joins along axis 0, broadcasting lanes, with an optional extra row that holds `last`."""
    lanes = max(part.shape[-1] for part in parts)
    parts = [jnp.broadcast_to(part, (*part.shape[:-1], lanes)) for part in parts]
    if last is not None:
        parts.append(jnp.full_like(parts[0][:1], last))
    return jnp.concatenate(parts)


def _padded(x: Array, index: Array) -> Array:
    entries = take(x, jnp.maximum(index, 0))
    return jnp.where(index[..., None] == PADDING, jnp.zeros_like(entries), entries)


def _gather(storage: Storage, x: list[Array]) -> list[Array]:
    return [take(x[0], index) for index in jax.tree.leaves(storage.next_state())]


def _gather_transposed(storage: Storage, y: list[Array]) -> list[Array]:
    flows = storage.flatten(jax.tree.unflatten(jax.tree.structure(storage.next_state()), y))
    return [_sum_into_states(storage, lambda slot, _: _padded(flows, slot))]


def _sort(storage: Storage, groups: list[Array]) -> Actions:
    assert storage.layout is not None and storage.layout.place is not None
    rows = _concatenate([group[0] for group in groups], 0)
    return [take(rows, place) for place in storage.split_actions(storage.layout.place)]


def _sort_transposed(storage: Storage, y: Actions) -> list[Array]:
    assert storage.layout is not None and storage.layout.pair is not None
    return [take(jnp.concatenate(y).reshape(-1, y[0].shape[-1]), p) for p in storage.layout.pair]


def _average(constants: tuple[Storage, Outcomes], x: list[Array]) -> Actions:
    storage, weights = constants
    ahead = jax.tree.map(lambda index: take(x[0], index), storage.next_state())
    return storage.add_up(jax.tree.map(lambda w, x: jnp.where(w == 0, 0, w * x), weights, ahead))


def _average_transposed(constants: tuple[Storage, Outcomes], y: Actions) -> list[Array]:
    storage, weights = constants
    flat, mass = storage.flatten(weights), jnp.concatenate(y)
    mass = mass.reshape(-1, mass.shape[-1])

    def inflow(slot: Array, pair: Array) -> Array:
        weight = _padded(flat, slot)
        return jnp.where(weight == 0, 0, weight * take(mass, pair))

    return [_sum_into_states(storage, inflow)]


def _sum_into_states(storage: Storage, inflow: Callable[[Array, Array], Array]) -> Array:
    assert storage.layout is not None
    incoming, sums = storage.layout.predecessors, []
    for slot, pair in zip(incoming.slot, incoming.pair, strict=True):
        unroll = storage.unrolled and len(slot) <= (32 if incoming.place is None else 16)
        sums.append(total(list(map(inflow, split(slot, unroll), split(pair, unroll)))))
    return sums[0] if incoming.place is None else take(_concatenate(sums, 0), incoming.place)
