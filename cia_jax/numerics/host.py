"""Calling NumPy and SciPy from inside a traced program."""

import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .unstable import call_on_buffers

T = TypeVar("T")
# Each holds tables of its own, and more would wait for the interpreter.
_MOST_THREADS = 4


def on_host(function: Callable, like: Any, *arguments: Any) -> Any:
    """`function(*arguments)` on pytrees of NumPy arrays. Its result takes the types of `like`.

    The function must neither change its arguments nor keep them: on a CPU they are XLA's own.
    """
    like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), like)
    return lax.platform_dependent(
        *arguments,
        cpu=lambda *xs: call_on_buffers(functools.partial(_fill, function), like, xs),
        default=functools.partial(by_copy, function, like),
    )


def by_copy(function: Callable, like: Any, *arguments: Any) -> Any:
    """`on_host` for an accelerator. Float64 travels as pairs of 32-bit words.

    A callback runs in a thread that does not see `with jax.enable_x64()`, where JAX would round.
    """
    types = jax.tree.map(lambda x: np.dtype(x.dtype), (like, arguments))
    shapes = jax.eval_shape(_as_words, like)

    def viewed(x: Any, dtype: np.dtype) -> np.ndarray:
        return np.asarray(x).view(dtype)[..., 0] if dtype == np.float64 else np.asarray(x)

    def run(arguments: tuple) -> Any:
        results = jax.tree.map(lambda x: np.empty(x.shape, x.dtype), shapes)
        _fill(function, *jax.tree.map(viewed, (results, arguments), types))
        return results

    words = jax.pure_callback(run, shapes, _as_words(arguments), vmap_method="sequential")
    return jax.tree.map(
        lambda x, dtype: x if x.dtype == dtype else lax.bitcast_convert_type(x, dtype),
        words,
        types[0],
    )


def in_threads(function: Callable[[Any], T], items: Iterable) -> Iterator[T]:
    """`map`, a few items at a time. SciPy's products and NumPy's copies let other threads run."""

    def run(item: Any) -> T:
        with np.errstate(all="ignore"):
            return function(item)

    items = iter(items)
    while few := list(itertools.islice(items, min(os.cpu_count() or 1, _MOST_THREADS))):
        if len(few) == 1:
            yield run(*few)
        else:
            with ThreadPoolExecutor(len(few)) as pool:
                results = list(pool.map(run, few))
            yield from results


def remembering_last(function: Callable[..., T]) -> Callable[..., T]:
    """A host function that is not run again while it is given equal pytrees.

    It works on copies of its arrays, which it may keep.
    """
    last: dict[Any, tuple[list, T]] = {}

    @functools.wraps(function)
    def remembering(*arguments: Any) -> T:
        tree: Any
        leaves, tree = jax.tree.flatten(arguments)
        kept = last.get(tree)
        if kept is None or not all(map(_equal, leaves, kept[0])):
            kept = None
            last.clear()  # First, so that two results are never held at once.
            copies = [x.copy() if isinstance(x, np.ndarray) else x for x in leaves]
            last[tree] = kept = copies, function(*tree.unflatten(copies))
        return kept[1]

    return remembering


def _equal(x: Any, y: Any) -> bool:
    return getattr(x, "dtype", None) == getattr(y, "dtype", None) and np.array_equal(x, y)


def _fill(function: Callable, results: Any, arguments: tuple) -> None:
    # Infinities and NaN are ordinary values here, as they are on the device.
    with np.errstate(all="ignore"):
        jax.tree.map(lambda to, x: np.copyto(to, x, "unsafe"), results, function(*arguments))


def _as_words(tree: Any) -> Any:
    def words(x: Array) -> Array:
        return lax.bitcast_convert_type(x, jnp.uint32) if x.dtype == np.float64 else x

    return jax.tree.map(words, tree)
