"""Drawing actions and outcomes by inverting their cumulative sums, for N episodes in each lane."""

import itertools
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from ..numerics.pieces import Pieces
from .storage import Outcomes, Storage, pick

# Up to this many choices, sums and searches are written out.
_UNROLLED = 16


def _running_total(weights: Array) -> Array:
    if len(weights) <= _UNROLLED:
        return jnp.stack(list(itertools.accumulate(weights)))
    # A parallel sum may rise by rounding across a weight of 0, which could then be drawn.
    return lax.cummax(jnp.where(weights > 0, jnp.cumsum(weights, 0), 0), 0)


def drawn(weights: Pieces, uniform: Array) -> Array:
    """A place along the first axis, for weights that serve one draw each. All zeros give −1."""
    totals = weights.accumulated(_running_total)
    mass = totals.max()
    place = (totals <= _target(uniform, mass)).astype(jnp.int32).sum()
    return jnp.where(mass > 0, place, -1).astype(jnp.int32)


def _target(uniform: Array, mass: Array) -> Array:
    """A point under the whole mass, even after rounding."""
    return jnp.minimum(uniform, 1 - jnp.finfo(mass.dtype).eps) * mass


class InverseCDF(NamedTuple):
    """Many distributions, as running totals that are searched in logarithmic time."""

    totals: Array
    """`[slots, L]`."""
    widest: int

    @classmethod
    def of(cls, weights: Array) -> Self:
        """From `[choices, n, L]`. Distribution i starts at slot i, with a stride of n."""
        return cls(_running_total(weights).reshape(-1, weights.shape[-1]), len(weights))

    @classmethod
    def of_outcomes(cls, storage: Storage, weights: Outcomes) -> Self:
        """One distribution for each state and action, at the slots that `storage.find` gives."""
        return cls(
            Pieces(cls.of(x).totals for x in storage.blocks(weights)).joined(), storage.widest
        )

    def draw(self, uniform: Array, first: Array, stride: Any, width: Any) -> Array:
        """The place of the drawn choice in its distribution, or −1 if that is all zeros."""
        first = jnp.broadcast_to(first, uniform.shape)
        mass = pick(self.totals, first + stride * (width - 1))
        target = _target(uniform, mass)

        def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = bounds
            middle = (low + high) // 2
            past = pick(self.totals, first + stride * middle) > target
            return jnp.where(past, low, middle + 1), jnp.where(past, middle, high)

        low = jnp.zeros(uniform.shape, jnp.int32)
        bounds, halvings = (
            (low, (low + width - 1).astype(jnp.int32)),
            (self.widest - 1).bit_length(),
        )
        _, place = lax.fori_loop(0, halvings, halve, bounds, unroll=self.widest <= _UNROLLED)
        return jnp.where(mass > 0, place, -1)
