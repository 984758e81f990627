"""A pytree of parameters as one named vector."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from ..model import checks


@dataclasses.dataclass(frozen=True)
class Parameters:
    """Converts between the user's pytree and the vector that optimisers move."""

    shaped: Callable[[Any], Any]
    """Turns any vector of one number a parameter into a pytree of JAX arrays."""
    dtype: np.dtype
    names: tuple[str, ...]
    positive: bool
    """Whether the vector holds the parameters' logs."""

    @classmethod
    def of(
        cls, init: Any, names: Sequence[str] | None, label: str, positive: bool = False
    ) -> tuple[Self, np.ndarray]:
        """The conversion, and `init` as a vector. `label` names a parameter that has no key."""
        paths, tree = jax.tree.flatten_with_path(init)
        found, leaves = [], []
        for path, leaf in paths:
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            name = name if name and not name[0].isdigit() else label + jax.tree_util.keystr(path)
            leaf = checks.as_array(name, leaf)
            if not checks.is_known(leaf):
                raise ValueError("a fit steers from the host, so it cannot run under jit or vmap")
            checks.require(f"the start of {name}", leaf, checks.FINITE, ["index"] * leaf.ndim)
            found += [name + (str(list(i)) if i else "") for i in np.ndindex(leaf.shape)]
            leaves.append(np.asarray(leaf, np.float64))
        if not found:
            raise ValueError("init holds no parameters")
        names = found if names is None else [names] if isinstance(names, str) else list(names)
        if len(names) != len(found):
            raise ValueError(f"names has {len(names)} entries, for {len(found)} parameters")
        dtype = checks.float_type(*(leaf for _, leaf in paths))
        zeros = [np.zeros(leaf.shape, dtype) for leaf in leaves]
        _, shaped = ravel_pytree(jax.tree.unflatten(tree, zeros))
        # `ravel_pytree` would round the start to float32, and its log must be taken first.
        vector = np.concatenate([leaf.ravel() for leaf in leaves])
        converter = cls(shaped, dtype, tuple(map(str, names)), positive)
        return converter, np.log(vector) if positive else vector

    def values(self, vector: Any) -> Any:
        """The parameters, still as one vector."""
        exp = np.exp if isinstance(vector, np.ndarray) else jnp.exp
        return exp(vector) if self.positive else vector

    def rounded(self, x: np.ndarray) -> np.ndarray:
        """The vector in the parameters' own precision."""
        with np.errstate(over="ignore"):
            return x.ravel().astype(self.dtype)

    def on_device(self, x: np.ndarray) -> Any:
        """A vector from the host as the user's pytree."""
        return self.shaped(self.rounded(x))
