"""Running a kernel, written for one flat axis of lanes, on a broadcast batch."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..numerics.devices import on_each_device
from .problem import Problem

# With fewer outcomes than this in a step, over all members, compilation is the larger cost.
UNROLLED_WORK = 2**16


def batch_shape(problem: Problem, *tables: Any) -> tuple[int, ...]:
    """The shape that the leading axes broadcast to."""
    leaves = jax.tree.leaves((problem.arrays, tables))
    return np.broadcast_shapes(*(x.shape[: problem.batch_rank] for x in leaves))


def over_lanes(kernel: Callable, problem: Problem, *tables: Any, shared: Any = None) -> Any:
    """`kernel(problem, *tables)`, with the batch axes of every array flattened into one.

    The kernel sees a leading axis of L lanes, or of 1 on an array that they share. The temperature
    always has L. Axes along which dense probabilities vary are mapped outside the lanes, so that
    each model is one matrix product over all of its lanes. `shared`, if given, has no batch axes
    and is passed last.
    """

    def local(unbatched: tuple, batched: tuple) -> Any:
        (storage, shared), (arrays, tables) = unbatched, batched
        run = kernel if shared is None else lambda *operands: kernel(*operands, shared)
        return _folded(run, dataclasses.replace(problem, storage=storage, arrays=arrays), tables)

    shape = batch_shape(problem, *tables)
    return on_each_device(local, (problem.storage, shared), (problem.arrays, tables), shape)


def _folded(kernel: Callable, problem: Problem, tables: tuple) -> Any:
    shape, rank = batch_shape(problem, *tables), problem.batch_rank
    is_dense = problem.storage.layout is None
    models = [i for i in range(rank) if is_dense and problem.arrays.probability.shape[i] > 1]
    lanes = [i for i in range(rank) if i not in models]

    def fold(x: Array) -> Array:
        sizes = [
            [shape[i] if any(x.shape[j] > 1 for j in axes) else 1 for i in axes]
            for axes in (models, lanes)
        ]
        own = x.shape[rank:]
        x = jnp.broadcast_to(
            jnp.moveaxis(x, models + lanes, range(rank)), (*sizes[0], *sizes[1], *own)
        )
        n_models, n_lanes = map(math.prod, sizes)
        return x.reshape(*[n_models] * (n_models > 1), n_lanes, *own)

    def unfold(x: Array) -> Array:
        own = x.shape[1 + bool(models) :]
        n_lanes = math.prod(shape[i] for i in lanes)
        x = jnp.broadcast_to(x, (*x.shape[: bool(models)], n_lanes, *own))
        x = x.reshape(*(shape[i] for i in models + lanes), *own)
        return jnp.moveaxis(x, range(rank), models + lanes)

    work = math.prod(shape) * math.prod(problem.arrays.probability.shape[rank:])
    storage = dataclasses.replace(problem.storage, unrolled=work >= UNROLLED_WORK)

    def run(arrays: Any, tables: tuple) -> Any:
        return kernel(dataclasses.replace(problem, storage=storage, arrays=arrays), *tables)

    temperature = jnp.broadcast_to(problem.arrays.temperature, shape)
    operands = dataclasses.replace(problem.arrays, temperature=temperature), tables
    if models:
        axes = jax.tree.map(lambda x: 0 if any(x.shape[i] > 1 for i in models) else None, operands)
        run = jax.vmap(run, axes)
    return jax.tree.map(unfold, run(*jax.tree.map(fold, operands)))
