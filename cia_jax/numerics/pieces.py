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

from .reductions import LIBRARY_SIZE

Pieces = list[Array]

_SHORT = 8


def split(x: Array, unroll: bool) -> Pieces:
    """Cuts the leading axis into pieces."""
    return [x[i : i + 1] for i in range(len(x))] if unroll else [x]


def _terms(pieces: Pieces, reduce: Callable) -> list[Array]:
    # The library that would reduce a large piece is slow along a short axis.
    short = len(pieces[0]) <= _SHORT and LIBRARY_SIZE <= pieces[0].size < 2**20
    pieces = [y for x in pieces for y in split(x, short)]
    return [x[0] if len(x) == 1 else reduce(x, 0) for x in pieces]


def total(pieces: Pieces) -> Array:
    """The sum over the split axis."""
    return functools.reduce(jnp.add, _terms(pieces, jnp.sum))


def largest(pieces: Pieces) -> Array:
    """The maximum over the split axis, which for booleans is `any`."""
    return functools.reduce(jnp.maximum, _terms(pieces, jnp.max))


def each(function: Callable[..., Array], *pieces: Pieces) -> Pieces:
    """Applies an elementwise function to matching pieces."""
    return [function(*xs) for xs in zip(*pieces, strict=True)]
