"""The data of a user's likelihood, as arrays that traced values can index and multiply."""

from typing import Any

import jax
import numpy as np

from .demonstrations import Demonstrations


def for_jax(data: Any) -> Any:
    """The pytree with its NumPy arrays and pandas series of numbers as JAX arrays.

    Raises `ValueError` if JAX's narrower type would lose the differences within a column.
    """
    return jax.tree.map(_moved, data, is_leaf=lambda x: isinstance(x, Demonstrations))


def _moved(x: Any) -> Any:
    if hasattr(x, "to_numpy") and x.ndim == 1:
        x = x.to_numpy()
    if not (isinstance(x, np.ndarray) and x.dtype.kind in "biuf"):
        return x
    with np.errstate(over="ignore", invalid="ignore"):
        narrow = x.astype(jax.dtypes.canonicalize_dtype(x.dtype))
        if narrow.dtype != x.dtype and x.size and _blurred(*np.atleast_1d(x, narrow)):
            raise ValueError(
                f"{narrow.dtype} cannot hold the differences among data as large as"
                f" {np.nanmax(np.abs(x)):.3g}: centre them first, or set JAX_ENABLE_X64=1"
            )
    return jax.device_put(narrow)


def _blurred(x: np.ndarray, narrow: np.ndarray) -> bool:
    if x.dtype.kind != "f":
        return bool((narrow != x).any())
    # A column whose spread is only the rounding of float64 is a constant.
    spread = x.std(0)
    return bool(((abs(narrow - x).max(0) > spread / 100) & (spread > 1e-12 * abs(x).max(0))).any())
