"""The least time that a device's measured bandwidth and arithmetic allow."""

import functools

import jax
import jax.numpy as jnp

from .measure import best_of

ON_CPU = jax.default_backend() == "cpu"


@functools.cache
def rates():
    """Bytes, float32 operations and exponentials a second."""
    size, side = (2**25, 1024) if ON_CPU else (2**28, 8192)
    x, matrix = jnp.ones(size, "float32"), jnp.ones((side, side), "float32")

    @jax.jit
    def stream(x):
        return jax.lax.fori_loop(0, 16, lambda _, x: x * 0.5 + 1, x)

    @jax.jit
    def exponentials(x):
        return jax.lax.fori_loop(0, 4, lambda _, x: sum(jnp.exp(-k * x) for k in range(1, 9)), x)

    product = jax.jit(lambda m: jnp.matmul(m, m, precision="highest"))
    return {
        "bytes": 16 * 2 * x.nbytes / best_of(lambda: stream(x)),
        "operations": 2 * side**3 / best_of(lambda: product(matrix)),
        "exponentials": 32 * size / best_of(lambda: exponentials(x)),
    }


def floor(n_bytes, operations, exponentials):
    """Memory and arithmetic may overlap, so the floor is the slower of the two."""
    rate = rates()
    arithmetic = operations / rate["operations"] + exponentials / rate["exponentials"]
    return max(n_bytes / rate["bytes"], arithmetic)
