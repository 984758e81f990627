"""Moving rows between kernels, whose lanes come last, and tables, whose lanes come first."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from . import unstable
from .primitives import linear_map
from .unstable import row_major


def flip(x: Array, gathered: bool = True) -> Array:
    """The transpose of the last two axes, as a copy of its own.

    On a CPU, XLA would fuse it into its neighbours as a strided loop that runs ten times slower. On
    a GPU it would store a kernel's arrays with lanes first, which matters if they are `gathered`.
    """
    return _flip(x, gathered=gathered)[0] if min(x.shape[-2:]) >= 8 else x.mT


def _flip_on_cpu(x: Array, gathered: bool) -> list[Array]:
    return [x.mT if x.size < 2**14 else row_major(row_major(x).mT)]


def _flip_on_gpu(x: Array, gathered: bool) -> list[Array]:
    return [row_major(lax.optimization_barrier(row_major(x)).mT) if gathered else x.mT]


_flip: Callable = unstable.primitive(
    "flip",
    lambda x, **_: [x.mT],
    lambda x, **_: unstable.Trace(jnp.matrix_transpose, x).result_types,
    lambda xs, axes, **static: _flip(jnp.moveaxis(xs[0], axes[0], 0), **static),
    lambda xs, tangents, **static: (_flip(*xs, **static), _flip(*tangents, **static)),
    lambda cotangents, _, **static: _flip(unstable.as_array(cotangents[0]), **static),
    on={"cpu": _flip_on_cpu, "gpu": _flip_on_gpu},
)


def widened(x: Array, lanes: int) -> Array:
    """`x` with its last lane repeated until its first axis has so many, unless all share it."""
    spare = 0 if len(x) == 1 else lanes - len(x)
    return x[np.minimum(np.arange(lanes), len(x) - 1)] if spare else x


def blank_table(lanes: int, steps: int, row: Any) -> Array:
    """A table `[lanes, steps, n]` for rows like this `[n, L]`."""
    return jnp.zeros((lanes, steps, row.shape[0]), row.dtype)


def read_row(table: Array, step: Array, lanes: int) -> Array:
    """`[n, lanes]` from `[L, steps, n]`."""
    row = lax.dynamic_index_in_dim(table, step, 1, False, allow_negative_indices=False)
    return flip(widened(row, lanes))


def read_source(table: Array, step: Array, lanes: int) -> Array:
    """The transpose of `write_row`: `read_row` with 0 in the lanes that the table does not have."""
    return jnp.where(np.arange(lanes) < len(table), read_row(table, step, lanes), 0)


def write_row(table: Array, row: Array, step: Array | int, gathered: bool = True) -> Array:
    """The table with a row `[n, L]` filled in, in place. Derivatives need that row to be blank.

    Stacking the rows and transposing them afterwards would cost as much as a whole backward pass.
    Lanes that the table does not have are left out.
    """
    return linear_map(_written, _taken, jnp.int32(step), (table, flip(row, gathered)[: len(table)]))


def _written(step: Array, operands: tuple[Array, Array]) -> Array:
    return _updated(*operands, step)


def _taken(step: Array, table: Array) -> tuple[Array, Array]:
    return table, _sliced(table, step)


@unstable.custom_vmap
def _updated(table: Array, row: Array, step: Array) -> Array:
    return lax.dynamic_update_index_in_dim(
        table, row, step, table.ndim - 2, allow_negative_indices=False
    )


@unstable.custom_vmap
def _sliced(table: Array, step: Array) -> Array:
    return lax.dynamic_index_in_dim(
        table, step, table.ndim - 2, False, allow_negative_indices=False
    )


# JAX's own rules would turn these into a scatter and a gather.
_updated.def_vmap(lambda size, mapped, *operands: (_updated(*operands), True))
_sliced.def_vmap(lambda size, mapped, *operands: (_sliced(*operands), True))
