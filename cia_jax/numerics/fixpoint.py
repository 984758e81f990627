"""Repeating a monotone update of flags or labels until nothing changes."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from .primitives import anywhere


def settle_within(update: Callable, start: Array, limit: Array | int) -> tuple[Array, Array]:
    """The result of at most `limit` updates of `[S, L]`, and which lanes had stopped changing."""

    def advance(state: tuple) -> tuple:
        new = update(state[0])
        return new, (new != state[0]).any(0), state[2] + 1

    state = start, jnp.ones(start.shape[1:], bool), jnp.int32(0)
    result, moved, _ = lax.while_loop(lambda s: anywhere(s[1]) & (s[2] < limit), advance, state)
    return result, ~moved


def settle(update: Callable, start: Array) -> Array:
    """The fixed point of an update that spreads along edges, and so needs at most S rounds."""
    return settle_within(update, start, len(start) + 1)[0]
