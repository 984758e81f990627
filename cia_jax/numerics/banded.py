"""Solving `(I − M) x = b` for a block tridiagonal M, with matrix products alone."""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax


def _times(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


class Banded(NamedTuple):
    """The block LU factors. Matrices are `[blocks, width, width]`."""

    order: Array
    """`[blocks, width]`: the row of M at each place, padded with the number of rows."""
    place: Array
    inverse: Array
    """Of each diagonal block, once the blocks before it have been eliminated."""
    lower: Array
    upper: Array
    """What each block takes from the block before, and from the one after, times that inverse."""

    @classmethod
    def of(
        cls, product: Callable[[Array], Array], order: Array, size: int, dtype: jnp.dtype
    ) -> Self:
        """Factorises the matrix whose product with `[size, columns]` is given."""
        blocks, width = order.shape
        place = jnp.argsort(order.ravel())[:size]
        # Columns three blocks apart share no row, so 3 · width probes reveal the whole band.
        probes = (place[:, None] % (3 * width) == jnp.arange(3 * width)).astype(dtype)
        band = product(probes).at[order].get(mode="fill", fill_value=0)

        def eliminate(upper: Array, inputs: tuple[Array, Array]) -> tuple[Array, tuple]:
            block, rows = inputs
            before, here, after = (
                lax.dynamic_slice_in_dim(rows, (block + side) % 3 * width, width, 1)
                for side in (-1, 0, 1)
            )
            inverse = jnp.linalg.inv(jnp.eye(width, dtype=dtype) - here - _times(before, upper))
            upper = _times(inverse, after)
            return upper, (inverse, before, upper)

        start = jnp.zeros((width, width), dtype)
        return cls(order, place, *lax.scan(eliminate, start, (jnp.arange(blocks), band))[1])

    def solve(self, b: Array, transposed: bool = False) -> Array:
        """For `b` of shape `[size, L]`."""

        def down(before: Array, inputs: tuple) -> tuple[Array, Array]:
            b, inverse, lower, upper = inputs
            if transposed:
                y = b + before
                return _times(upper.T, y), y
            y = _times(inverse, b + _times(lower, before))
            return y, y

        def up(after: Array, inputs: tuple) -> tuple[Array, Array]:
            y, inverse, lower, upper = inputs
            if transposed:
                x = _times(inverse.T, y + after)
                return _times(lower.T, x), x
            x = y + _times(upper, after)
            return x, x

        x, factors = b.at[self.order].get(mode="fill", fill_value=0), self[2:]
        x = lax.scan(down, jnp.zeros_like(x[0]), (x, *factors))[1]
        x = lax.scan(up, jnp.zeros_like(x[0]), (x, *factors), reverse=True)[1]
        return x.reshape(-1, x.shape[-1])[self.place]
