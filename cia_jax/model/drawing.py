"""Drawing actions and outcomes, for N episodes in each lane at once."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from .storage import Outcomes, Storage


def pick(table: Array, row: Array) -> Array:
    """`table[row[n, l], l]` for a table `[rows, L]` or `[rows, 1]`."""
    lane = jnp.arange(table.shape[1])
    return table.at[row, lane].get(mode="clip")


def _running_total(weights: Array) -> Array:
    if len(weights) <= 64:
        return lax.scan(lambda x, w: (x + w, x + w), jnp.zeros_like(weights[0]), weights)[1]
    # A parallel sum may rise by rounding across a weight of 0, which could then be drawn.
    return lax.cummax(jnp.where(weights > 0, jnp.cumsum(weights, 0), 0), 0)


class Urns(NamedTuple):
    """Many distributions, as running totals that are searched in logarithmic time."""

    totals: Array
    """`[slots, L]`."""
    widest: int

    @classmethod
    def of(cls, weights: Array) -> Self:
        """From `[choices, urns, L]`. Urn i starts at slot i, with a stride of `urns`."""
        return cls(_running_total(weights).reshape(-1, weights.shape[-1]), len(weights))

    @classmethod
    def of_outcomes(cls, storage: Storage, weights: Outcomes) -> Self:
        """One urn for each state and action, at the slots that `storage.find` gives."""
        blocks = [_running_total(block) for block in storage.join(weights)]
        return cls(storage.flatten_blocks(blocks), max(map(len, blocks)))

    def draw(self, uniform: Array, first: Array, stride: Array | int, width: Array | int) -> Array:
        """The place of the drawn choice in its urn, or −1 if the urn is empty."""
        mass = pick(self.totals, first + stride * (width - 1))
        target = jnp.minimum(uniform * mass, jnp.nextafter(lax.stop_gradient(mass), 0))

        def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = bounds
            middle = (low + high) // 2
            past = pick(self.totals, first + stride * middle) > target
            return jnp.where(past, low, middle + 1), jnp.where(past, middle, high)

        low = jnp.zeros(uniform.shape, jnp.int32)
        bounds = low, (low + width - 1).astype(jnp.int32)
        _, place = lax.fori_loop(0, (self.widest - 1).bit_length(), halve, bounds)
        return jnp.where(mass > 0, place, -1)


def next_states(storage: Storage, slot: Array) -> Array:
    """The state that each slot's outcome leads to."""
    if storage.layout is None:
        return slot // (storage.n_states * storage.n_actions)
    listed = storage.flatten(jax.tree.map(lambda x: x[..., None], storage.next_state()))
    return pick(listed, slot)
