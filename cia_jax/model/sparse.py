"""Storage for a model that lists the outcomes of each action. See `layout` for its tables."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..numerics.pieces import Pieces, elementwise, where
from ..numerics.primitives import linear_map
from ..numerics.records import record
from .layout import PADDING, Layout, of_pairs
from .storage import UNROLLED_TERMS, Actions, Outcomes, States, Storage, is_outcomes, take

T = TypeVar("T")


@record
class Sparse(Storage):
    """Every action has K outcomes, some of which may be padding."""

    layout: Layout
    chunk_rows: Array | None = None
    """`[R]`: the states that act, if `chunk` has chosen some. Next states may still be any."""
    first_row: Array | None = None
    """Given if those count up from it, so that tables can be sliced and need no gather."""

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [block.shape for block in self.layout.next_state]

    def next_state(self) -> Outcomes:
        return self.split_outcomes(self.layout.next_state)

    def per_outcome(self, x: Array) -> Outcomes:
        if self.layout.edge is None:
            return super().per_outcome(x)
        return self.split_outcomes([_padded(x.T, edge) for edge in self.layout.edge])

    def listed(self, xp: Any = jnp) -> tuple[Any, Any, Any]:
        if self.layout.rows is not None:
            pair, next_state = xp.asarray(self.layout.rows)
            return pair % self.n_states, pair // self.n_states, next_state
        return *super().listed(xp)[:2], xp.asarray(self.layout.next_state[0]).T.ravel()

    def sources(self, state: Array, action: Array) -> Array:
        if self.layout.edge is None:
            return super().sources(state, action)
        edges = jnp.concatenate([edge.ravel() for edge in self.layout.edge])
        (first, stride, width), depth = self.find(state, action), self._depths(state, action)
        slot = jnp.where(depth < width, first + stride * depth, 0)
        return jnp.where(depth < width, take(edges, slot), PADDING)

    def outcomes_of(self, state: Array) -> tuple[Array, Array]:
        edge, next_state = self.layout.edge, take(self.layout.next_state[0].T, state).T
        return next_state, super().outcomes_of(state)[1] if edge is None else take(
            edge[0].T, state
        ).T

    def at_next_state(self, x: States) -> Outcomes:
        def gather(storage: Storage, x: States) -> Outcomes:
            return elementwise(take)(x, storage.next_state())

        return self._linear(gather, Sparse.into_states, x)

    def into_states(self, x: Outcomes) -> States:
        flows = self.flatten(x)
        return self._sum_into_states(lambda slot, _: _padded(flows, slot))

    def spread(self, weights: Outcomes, mass: Actions) -> States:
        listed, masses = self.flatten(weights), _by_pair(mass)

        def inflow(slot: Array, pair: Array) -> Array:
            weight = _padded(listed, slot)
            return jnp.where(weight == 0, 0, weight * take(masses, pair))

        return self._sum_into_states(inflow)

    def _sum_into_states(self, inflow: Callable[[Array, Array], Array]) -> States:
        incoming, sums = self.layout.predecessors, []
        for slot, pair in zip(incoming.slot, incoming.pair, strict=True):
            unroll = self.unrolled and len(slot) <= (32 if incoming.place is None else 16)
            sums.append(elementwise(inflow)(Pieces.of(slot, unroll), Pieces.of(pair, unroll)).sum())
        return sums[0] if incoming.place is None else take(_with_zero_row(sums), incoming.place)

    def matrix(self, weights: Outcomes) -> Array:
        return self._matrices(weights)[0]

    def _matrices(self, weights: Outcomes) -> list[Array]:
        """`[L, s, S]` for each block, whose next states are compared with every state."""
        states, matrices = jnp.arange(self.n_states, dtype=jnp.int32), []
        for weight, to in zip(self.blocks(weights), self.layout.next_state, strict=True):
            weight = weight.reshape(-1, *weight.shape[2:]).mT[..., None]
            terms = weight, to.reshape(len(weight), 1, -1, 1)
            share, there = (Pieces.of(x, len(x) <= UNROLLED_TERMS) for x in terms)
            matrices.append(where(there == states, share, 0).sum())
        return matrices

    @property
    def by_term(self) -> bool:
        return all(piece.shape[:2] == (1, 1) for piece in jax.tree.leaves(self.next_state()))

    def follow(self, preference: Actions, weights: Outcomes) -> Callable[[States], States]:
        """`average` under each state's preferred action, which gathers A times less.

        For one lane, and outcomes that are held `by_term`.
        """
        preferred = (preference == preference.max()).parts
        (rows, *other_rows), (shares, *other_shares) = self.next_state().parts, weights.parts
        for chosen, to, weight in zip(preferred[1:], other_rows, other_shares, strict=True):
            rows, shares = where(chosen[..., 0], to, rows), where(chosen, weight, shares)
        return lambda x: (shares * elementwise(take)(x, rows)).sum()[0]

    # A chunk of states at a time, in every lane.

    def chunk(self, tree: T, rows: Array, first_row: Array | None) -> T:
        """`tree`, which holds this storage and its arrays, for the states `[R]` alone."""
        chosen = dataclasses.replace(self, chunk_rows=rows, first_row=first_row)
        layout, cut_outcomes = chosen._chunk_of_outcomes()
        chosen = dataclasses.replace(chosen, layout=layout)

        def cut(x: Any) -> Any:
            if is_outcomes(x):
                return cut_outcomes(x)
            return chosen if isinstance(x, Storage) else chosen.at_rows(x) if x.ndim > 1 else x

        return jax.tree.map(cut, tree, is_leaf=lambda x: isinstance(x, Storage) or is_outcomes(x))

    def _chunk_of_outcomes(self) -> tuple[Layout, Callable]:
        blocks = [self._chosen(self.layout.next_state[0], -1)]
        return dataclasses.replace(self.layout, next_state=blocks), elementwise(self.at_rows)

    def at_rows(self, x: States) -> States:
        return x if self.chunk_rows is None or x.shape[-2] == 1 else self._chosen(x, -2)

    def _chosen(self, x: Array, axis: int) -> Array:
        assert self.chunk_rows is not None
        if self.first_row is None:
            return jnp.take(x, self.chunk_rows, axis, mode="clip")
        return jax.lax.dynamic_slice_in_dim(x, self.first_row, len(self.chunk_rows), axis)

    def send(self, weights: Outcomes, mass: Actions, to: States) -> States:
        """`to + spread(weights, mass)` for a chunk, added in place."""
        flows = where(weights == 0, 0, weights * self.at_action(mass))
        for index, flow in zip(*map(jax.tree.leaves, (self.next_state(), flows)), strict=True):
            to = to.at[index].add(flow, mode="promise_in_bounds", wrap_negative_indices=False)
        return to

    def _linear(self, forward: Callable, transpose: Callable, x: Any) -> Any:
        # The table of predecessors is for all states. A chunk is transposed by JAX's scatter.
        whole = self.chunk_rows is None
        return linear_map(forward, transpose, self, x) if whole else forward(self, x)


@record
class Ragged(Sparse):
    """Actions whose numbers of outcomes differ widely, sorted into blocks `[width, 1, rows]`."""

    @property
    def _pairs(self) -> Pieces:
        assert self.layout.pair is not None
        return Pieces(self.layout.pair)

    @property
    def _place(self) -> Array:
        assert self.layout.place is not None
        return self.layout.place

    @property
    def _starts(self) -> list[int]:
        """The place of each block's first row. The last entry stands for no row."""
        return np.cumsum([0, *(shape[2] for shape in self.shapes)]).tolist()

    def split_outcomes(self, blocks: list[Array]) -> Outcomes:
        return Pieces(Pieces.of(block, self.unrolled and len(block) <= 8) for block in blocks)

    def blocks(self, x: Outcomes) -> list[Array]:
        return list(x.joined().parts)

    @property
    def by_term(self) -> bool:
        return False

    def at_state(self, x: States) -> Any:
        x = self.at_rows(x)
        return x if len(x) == 1 else elementwise(lambda pair: take(x, pair % len(x)))(self._pairs)

    def at_action(self, x: Actions) -> Pieces:
        return elementwise(take)(_by_pair(x), self._pairs)

    def by_action(self, reduced: Pieces, empty: float) -> Actions:
        def sort(storage: Ragged, groups: Pieces) -> Actions:
            rows = _with_zero_row([group[0] for group in groups.parts])
            return elementwise(take)(rows, storage.split_actions(storage._place))

        lanes = max(group.shape[-1] for group in reduced.parts)
        reduced = elementwise(lambda x: jnp.broadcast_to(x, (*x.shape[:-1], lanes)))(reduced)
        absent = self.split_actions(self._place[..., None] == self._starts[-1])
        return where(absent, empty, self._linear(sort, Ragged.at_action, reduced))

    def matrix(self, weights: Outcomes) -> Array:
        rows = self._matrices(weights)
        return jnp.concatenate([*rows, jnp.zeros_like(rows[0][:, :1])], 1)[:, self._place].sum(1)

    def slots(self) -> tuple[Array, Array]:
        both = list(map(jnp.broadcast_arrays, self._pairs.parts, self.layout.next_state))
        pair, next_state = (jnp.concatenate([x[i].ravel() for x in both]) for i in (0, 1))
        return pair, next_state

    def find(self, state: Array, action: Array) -> tuple[Array, Any, Any]:
        row, slots_before = self._place[action, state], 0
        first, stride, width = (jnp.zeros_like(row),) * 3
        for start, (k, _, size) in zip(self._starts, self.shapes, strict=False):
            inside = (start <= row) & (row < start + size)
            first = jnp.where(inside, slots_before + row - start, first)
            stride, width = jnp.where(inside, size, stride), jnp.where(inside, k, width)
            slots_before += k * size
        return first, stride, width

    def outcomes_of(self, state: Array) -> tuple[Array, Array]:
        source = self.sources(state, jnp.arange(self.n_actions, dtype=jnp.int32)[:, None])
        return take(self.listed()[2], jnp.maximum(source, 0)), source

    def _chunk_of_outcomes(self) -> tuple[Layout, Callable]:
        layout, kept = of_pairs(self.layout, self._chosen(self._place, -1))
        return layout, functools.partial(elementwise(lambda at, x: x[:, :, at]), Pieces(kept))

    def send(self, weights: Outcomes, mass: Actions, to: States) -> States:
        # A block may keep rows that are not among the chosen, and those send nothing.
        real = Pieces(
            (self._place.ravel()[pair] == start + np.arange(pair.size))[..., None]
            for start, pair in zip(self._starts, self._pairs.parts, strict=False)
        )
        return super().send(where(real, weights, 0), mass, to)


def _by_pair(x: Actions) -> Array:
    whole = x.joined()
    return whole.reshape(-1, whole.shape[-1])


def _with_zero_row(parts: list[Array]) -> Array:
    return Pieces([*parts, jnp.zeros_like(parts[0][:1])]).joined()


def _padded(x: Array, index: Array) -> Array:
    entries = take(x, jnp.maximum(index, 0))
    return jnp.where(index[..., None] == PADDING, jnp.zeros_like(entries), entries)
