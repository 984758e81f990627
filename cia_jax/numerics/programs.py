"""A traced function that compares equal to any other that computes the same thing.

`jit` caches by a function's identity. A closure made afresh for each call therefore compiles each
time, and one that is reused keeps the old values of whatever it closes over. Tracing every time is
cheap, and avoids both.
"""

from collections.abc import Callable, Hashable
from typing import Any, Self

import jax
import numpy as np
from jax.extend.core import Jaxpr, Literal

from .records import record, static


class _Code:
    def __init__(self, jaxpr: Jaxpr, result: Any) -> None:
        self.jaxpr, self.result = jaxpr, result
        numbers: dict[Any, int] = {}

        def name(atom: Any) -> Hashable:
            if isinstance(atom, Literal):
                return atom.aval, np.asarray(atom.val).tobytes()
            return atom.aval, numbers.setdefault(atom, len(numbers))

        inputs = tuple(map(name, [*jaxpr.constvars, *jaxpr.invars]))
        # Inner jaxprs compare by identity. `jit` reuses them, and a miss only costs a compilation.
        equations = tuple(
            (e.primitive, tuple(e.params.items()), *map(name, [*e.invars, *e.outvars]))
            for e in jaxpr.eqns
        )
        self.key = inputs, equations, tuple(map(name, jaxpr.outvars)), result

    def __hash__(self) -> int:
        return hash(self.key[0])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Code) and self.key == other.key


@record
class Program:
    """A pytree whose leaves are the arrays that a function closed over."""

    constants: list[Any]
    code: _Code = static()

    @classmethod
    def trace(cls, function: Callable, x: Any) -> tuple[Self, Any]:
        """The program for arguments like `x`, and the shapes of its result."""
        closed, result = jax.make_jaxpr(lambda x: function(x), return_shape=True)(x)
        code = _Code(closed.jaxpr, jax.tree.structure(result))
        # An array that is spread over hosts stays where it is.
        constants = [c if isinstance(c, jax.Array) else jax.device_put(c) for c in closed.consts]
        return cls(constants, code), result

    def __call__(self, x: Any) -> Any:
        return self.code.result.unflatten(
            jax.core.eval_jaxpr(self.code.jaxpr, self.constants, *jax.tree.leaves(x))
        )
