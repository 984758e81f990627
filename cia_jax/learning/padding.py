"""Lengths to pad data to, so that data of about the same size run the same compiled program."""

import numpy as np

# Up to this length, the rows that a fit reads take no time beside planning.
_SHORTEST = 256
_in_use: set[int] = set()


def padded_length(length: int) -> int:
    """A length that is in use and wastes no more than half, or else a new one with room to spare.

    With a fixed ladder of lengths, sizes on either side of a rung would compile twice.
    """
    fitting = [used for used in _in_use if length <= used <= max(2 * length, _SHORTEST)]
    if fitting:
        return min(fitting)
    # Four rungs to an octave, so that other processes find their programs in a cache on disk.
    roomy = max(length + length // 4, _SHORTEST)
    rung = 1 << (roomy.bit_length() - 3)
    _in_use.add(chosen := roomy + -roomy % rung)
    return chosen


def padded(x: np.ndarray, length: int, filler: float) -> np.ndarray:
    """`x [N]`, filled up to this length."""
    return np.concatenate([x, np.full(length - len(x), filler, x.dtype)])
