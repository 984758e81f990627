"""Calling NumPy and SciPy from inside a traced program."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def on_host(function: Callable, like: Any, *arguments: Any) -> Any:
    """`function(*arguments)` on pytrees of NumPy arrays. Its result takes the types of `like`.

    A callback runs in a thread that does not see `with jax.enable_x64()`, where JAX would round
    float64 to float32. So those arrays travel as pairs of 32-bit words.
    """
    like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), like)
    types = jax.tree.map(lambda x: np.dtype(x.dtype), arguments)

    def received(x: Array, dtype: np.dtype) -> np.ndarray:
        return np.asarray(x).view(dtype)[..., 0] if dtype == np.float64 else np.asarray(x)

    def returned(x: Any, kind: jax.ShapeDtypeStruct) -> np.ndarray:
        x = np.asarray(np.broadcast_to(x, kind.shape), kind.dtype, order="C")
        return x[..., None].view(np.uint32) if kind.dtype == np.float64 else x

    def run(*arguments: Any) -> Any:
        # Infinities and NaN are ordinary values here, as they are on the device.
        with np.errstate(all="ignore"):
            return jax.tree.map(returned, function(*jax.tree.map(received, arguments, types)), like)

    shapes = jax.eval_shape(_as_words, like)
    words = jax.pure_callback(run, shapes, *_as_words(arguments), vmap_method="sequential")
    return jax.tree.map(
        lambda x, kind: x if x.dtype == kind.dtype else lax.bitcast_convert_type(x, kind.dtype),
        words,
        like,
    )


def _as_words(tree: Any) -> Any:
    return jax.tree.map(
        lambda x: lax.bitcast_convert_type(x, jnp.uint32) if x.dtype == np.float64 else x, tree
    )
