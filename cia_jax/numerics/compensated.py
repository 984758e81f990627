"""Numbers held as a high and a low float, whose sum has twice the digits of either."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from .pieces import elementwise
from .softmax import finite_part


def two_sum(high: Array, low: Array) -> tuple[Array, Array]:
    """The same sum, with all that fits in the high part. For −inf, that part is 0."""
    dead, low = low == -jnp.inf, finite_part(low)
    total = high + low
    part = total - high
    low = (high - (total - part)) + (low - part)
    return jnp.where(dead, 0, total), jnp.where(dead, -jnp.inf, low)


@elementwise
def rounded(x: Array) -> Array:
    """`x` with one rounding for all of its uses, and +inf for NaN.

    XLA may fuse a product into some of the sums that use it and not into others, and a difference
    between two uses would then be rounding alone. A selection in between prevents that.
    """
    return jnp.where(jnp.isnan(x), jnp.inf, x)


def split_float64(x: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """A result from the host as a high and a low part of the given type."""
    high = np.where(x == -np.inf, 0, x).astype(dtype)
    return high, (x - high).astype(dtype)


def common_part(x: Array, among: Array | bool = True) -> Array:
    """`[L]`: the most that can be taken from all of `x[among]` without carrying any across 0.

    A mean would do harm: one huge entry would wipe out the digits of all the others.
    """
    low = jnp.where(among, x, jnp.inf).min(0)
    common = jnp.minimum(jnp.maximum(low, 0), x.max(0))
    return jnp.where(jnp.isfinite(common), common, 0)
