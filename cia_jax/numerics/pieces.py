"""An array whose short first axis may be written out term by term.

XLA fuses a sum that is written out into one kernel, and runs a reduction over a short axis several
times slower. So an axis of actions or outcomes is cut into pieces: many of length 1 when it is
short, and a single one when unrolling it would make compilation slow. Arithmetic is the same for
both, and for a plain array.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array


def elementwise(function: Callable) -> Callable[..., Any]:
    """Lets a function of arrays take `Pieces`. Any other argument broadcasts against each piece."""

    @functools.wraps(function)
    def on_pieces(*arguments: Any) -> Any:
        counts = {len(x.parts) for x in arguments if isinstance(x, Pieces)}
        if not counts:
            return function(*arguments)
        (count,) = counts
        columns = (x.parts if isinstance(x, Pieces) else [x] * count for x in arguments)
        return Pieces(map(on_pieces, *columns))

    return on_pieces


def _operator(function: Callable, swapped: bool = False) -> Callable[..., "Pieces"]:
    return elementwise((lambda a, b: function(b, a)) if swapped else function)


@jax.tree_util.register_pytree_node_class
class Pieces:
    """An array as consecutive parts of its first axis.

    Parts that are `Pieces` themselves are groups of rows, each of which is reduced on its own.
    """

    def __init__(self, parts: Iterable[Any]) -> None:
        self.parts = tuple(parts)

    @classmethod
    def of(cls, x: Array, unroll: bool) -> Self:
        """`x`, whole or cut into parts of length 1."""
        return cls([x[i : i + 1] for i in range(len(x))] if unroll else [x])

    def joined(self) -> Any:
        """The plain array, or one for each group. Parts that have one lane are broadcast."""
        if isinstance(self.parts[0], Pieces):
            return Pieces(group.joined() for group in self.parts)
        lanes = max(x.shape[-1] for x in self.parts)
        return jnp.concatenate([jnp.broadcast_to(x, (*x.shape[:-1], lanes)) for x in self.parts])

    def sum(self, axis: int = 0) -> Any:
        """The sum over the first axis, which is the only one that can be reduced."""
        return self._reduced(jnp.add, jnp.sum, axis)

    def max(self, axis: int = 0) -> Any:
        """The maximum over the first axis. For booleans it is `any`."""
        return self._reduced(jnp.maximum, jnp.max, axis)

    def _reduced(self, combine: Callable, reduce: Callable, axis: int) -> Any:
        assert axis == 0
        if isinstance(self.parts[0], Pieces):
            return Pieces(group._reduced(combine, reduce, axis) for group in self.parts)
        return functools.reduce(
            combine, [x[0] if len(x) == 1 else reduce(x, 0) for x in self.parts]
        )

    def accumulated(self, whole: Callable[[Array], Array]) -> "Pieces":
        """The running sums along the first axis. `whole` finds those of a single long part."""
        return Pieces(
            itertools.accumulate(self.parts) if len(self.parts) > 1 else map(whole, self.parts)
        )

    def astype(self, dtype: Any) -> "Pieces":
        """The same numbers in another type."""
        return jax.tree.map(lambda x: x.astype(dtype), self)

    @property
    def dtype(self) -> Any:
        """The type of the entries."""
        return self.parts[0].dtype

    def tree_flatten(self) -> tuple[tuple, None]:
        return self.parts, None

    @classmethod
    def tree_unflatten(cls, _: None, parts: Iterable[Any]) -> Self:
        return cls(parts)

    __array_ufunc__ = None  # So that NumPy leaves an operation to the methods below.
    __add__ = __radd__ = _operator(operator.add)
    __mul__ = __rmul__ = _operator(operator.mul)
    __and__ = __rand__ = _operator(operator.and_)
    __or__ = __ror__ = _operator(operator.or_)
    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, swapped=True)
    __lt__, __gt__ = _operator(operator.lt), _operator(operator.gt)
    __le__, __ge__ = _operator(operator.le), _operator(operator.ge)
    __neg__, __abs__ = _operator(operator.neg), _operator(abs)
    __rtruediv__ = _operator(operator.truediv, swapped=True)
    __truediv__, __invert__ = _operator(operator.truediv), _operator(operator.invert)
    __eq__: Any = _operator(operator.eq)
    __ne__: Any = _operator(operator.ne)


where, exp, log1p = elementwise(jnp.where), elementwise(jnp.exp), elementwise(jnp.log1p)
zeros_like = elementwise(jnp.zeros_like)
