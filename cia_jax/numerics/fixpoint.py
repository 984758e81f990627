"""Repeating a monotone update of flags until nothing changes."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from .primitives import anywhere


def settle(update: Callable[[Array], Array], start: Array) -> Array:
    """The fixed point of an update that only ever sets flags, or only ever clears them."""

    def advance(state: tuple[Array, Array]) -> tuple[Array, Array]:
        new = update(state[0])
        return new, anywhere(new != state[0])

    return lax.while_loop(lambda state: state[1], advance, (start, jnp.array(True)))[0]
