"""Short axes held as Python lists.

XLA fuses a sum written out term by term into one kernel, and runs a reduction over a short axis
several times slower. So an axis of actions or outcomes is kept as a list of pieces, each with a
leading axis: many pieces of length 1 when the axis is short, and one whole piece when unrolling
it would make compilation slow. Code written for the list serves both.
"""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

Pieces = list[Array]


def split(x: Array, unroll: bool) -> Pieces:
    """Cuts the leading axis into pieces."""
    return [x[i : i + 1] for i in range(len(x))] if unroll else [x]


def total(pieces: Pieces) -> Array:
    """The sum over the split axis."""
    return functools.reduce(jnp.add, [x[0] if len(x) == 1 else x.sum(0) for x in pieces])


def largest(pieces: Pieces) -> Array:
    """The maximum over the split axis, which for booleans is `any`."""
    return functools.reduce(jnp.maximum, [x[0] if len(x) == 1 else x.max(0) for x in pieces])


def each(function: Callable[..., Array], *pieces: Pieces) -> Pieces:
    """Applies an elementwise function to matching pieces."""
    return [function(*xs) for xs in zip(*pieces, strict=True)]
