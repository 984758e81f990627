"""Several sums or maxima at once."""

from collections.abc import Callable, Sequence

import numpy as np
from jax import Array, lax

# From this size XLA's CPU back end hands a reduction to a library, which is quick and needs no
# compiling. Below it, each would compile to several kernels.
_LIBRARY_SIZE = 4096


def sums(*arrays: Array) -> list[Array]:
    """The sum of each over its first axis. They have one shape and type."""
    return _reduced(arrays, [(lax.add, 0.0)] * len(arrays))


def maxima(*arrays: Array) -> list[Array]:
    """The maximum of each over its first axis. They have one shape and type."""
    # The library is slow at a maximum that it must first compute the terms of.
    return _reduced(arrays, [(lax.max, -np.inf)] * len(arrays), by_library=False)


def extremes(x: Array) -> list[Array]:
    """The minimum and the maximum over the first axis."""
    return _reduced((x, x), [(lax.min, np.inf), (lax.max, -np.inf)])


def _reduced(
    arrays: Sequence[Array], monoids: list[tuple[Callable, float]], by_library: bool = True
) -> list[Array]:
    operations = [operation for operation, _ in monoids]
    starts = [np.array(start, arrays[0].dtype) for _, start in monoids]
    if by_library and arrays[0].size >= _LIBRARY_SIZE:
        return [lax.reduce(*each, [0]) for each in zip(arrays, starts, operations, strict=True)]

    def combine(xs: list[Array], ys: list[Array]) -> list[Array]:
        return [operation(x, y) for operation, x, y in zip(operations, xs, ys, strict=True)]

    # Alone, even a small one would be split into several kernels.
    copies = 2 if len(arrays) == 1 and arrays[0].size < _LIBRARY_SIZE else 1
    operations *= copies
    return lax.reduce([*arrays] * copies, starts * copies, combine, [0])[: len(arrays)]
