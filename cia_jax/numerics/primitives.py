"""Functions that keep their own rules under every JAX transformation.

`jax.custom_jvp` and `custom_vmap` lose their rules in some nestings, such as a second derivative
through a scan. A primitive never does.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from . import unstable
from .unstable import is_zero


def moving(tangents: Any) -> Any:
    """The tangents with None for each that is known to be zero, so that scans can carry them."""
    return jax.tree.map(lambda t: None if is_zero(t) else t, tangents, is_leaf=is_zero)


def tangent_of(function: Callable, primals: tuple, tangents: tuple) -> Any:
    """The tangent of `function(*primals)`. Leaves whose tangent is None cost nothing."""
    return with_tangent(function, primals, tangents)[1]


def with_tangent(function: Callable, primals: tuple, tangents: tuple) -> tuple[Any, Any]:
    """The function's result, and that tangent."""
    tree: Any
    leaves, tree = jax.tree.flatten(primals)
    slopes = tree.flatten_up_to(tangents)
    active = [i for i, slope in enumerate(slopes) if slope is not None]

    def restricted(*changed: Array) -> Any:
        new = dict(zip(active, changed, strict=True))
        return function(*tree.unflatten([new.get(i, leaf) for i, leaf in enumerate(leaves)]))

    return jax.jvp(restricted, [leaves[i] for i in active], [slopes[i] for i in active])


def call_primitive(name: str, *rules: Callable) -> Callable:
    """A primitive that calls a function on pytrees. Its rules are as for `unstable.primitive`."""

    def run(*leaves: Array, trace: unstable.Trace, **_: Any) -> list[Array]:
        return trace.run(trace.constants, leaves)

    return unstable.primitive(name, run, lambda *_, trace, **__: trace.result_types, *rules)


def call(primitive: Callable, function: Callable, arguments: tuple, **static: Any) -> Any:
    """`function(*arguments)`, as one equation of a `call_primitive`.

    Its rules receive `function`, and the tree structures `inputs` and `outputs`.
    """
    (leaves, inputs), trace = jax.tree.flatten(arguments), unstable.Trace(function, *arguments)
    outputs: Any = jax.tree.structure(trace.result)
    static |= {"trace": trace, "function": function, "inputs": inputs, "outputs": outputs}
    return outputs.unflatten(primitive(*leaves, **static))


def linear_map(forward: Callable, transpose: Callable, constants: Any, x: Any) -> Any:
    """`forward(constants, x)`, linear in `x`, whose adjoint is `transpose(constants, y)`."""
    return call(_linear, forward, (constants, x), transpose=transpose)


def _linear_jvp(primals: Sequence, tangents: Sequence, **static: Any) -> tuple[list, list]:
    constants, x = static["inputs"].unflatten(primals)
    d_constants, dx = static["inputs"].unflatten(tangents)
    forward, terms = static["function"], []
    if jax.tree.leaves(moving(dx)):
        dx = jax.tree.map(unstable.as_array, dx, is_leaf=is_zero)
        terms.append(_linear(*jax.tree.leaves((constants, dx)), **static))
    if jax.tree.leaves(moving(d_constants)):
        # An infinite term stays infinite however its coefficient moves.
        x = jax.tree.map(lambda x: jnp.where(jnp.isinf(x), 0, x), x)
        slope = tangent_of(lambda c: forward(c, x), (constants,), (moving(d_constants),))
        terms.append(jax.tree.leaves(slope))
    summed = [functools.reduce(jnp.add, parts) for parts in zip(*terms, strict=True)]
    return _linear(*primals, **static), summed


def _linear_transpose(cotangents: Sequence, *leaves: Any, **static: Any) -> list:
    constants, _ = static["inputs"].unflatten(leaves)
    y = static["outputs"].unflatten(map(unstable.as_array, cotangents))
    result = jax.tree.leaves(linear_map(static["transpose"], static["function"], constants, y))
    return [None] * (len(leaves) - len(result)) + result


def _fronted(leaves: Sequence, axes: Sequence, inputs: Any) -> tuple[Any, tuple]:
    """The mapped axes of the constants, and `(constants, x)` with those first and `x` mapped."""
    first = next(pair for pair in zip(leaves, axes, strict=True) if pair[1] is not None)
    n_constants = inputs.children()[0].num_leaves
    mapped = [0 if i >= n_constants or axis is not None else None for i, axis in enumerate(axes)]
    fronted = [
        x if to is None else unstable.mapped_first(x, axis, *first)
        for x, axis, to in zip(leaves, axes, mapped, strict=True)
    ]
    return inputs.unflatten(mapped)[0], inputs.unflatten(fronted)


def _linear_batch(leaves: Sequence, axes: Sequence, **static: Any) -> list:
    in_axes, arguments = _fronted(leaves, axes, static["inputs"])
    forward, transpose = (jax.vmap(static[f], (in_axes, 0)) for f in ("function", "transpose"))
    return jax.tree.leaves(linear_map(forward, transpose, *arguments))


_linear = call_primitive("linear_map", _linear_batch, _linear_jvp, _linear_transpose)


def deferred(function: Callable, constants: Any, x: Any) -> Any:
    """`function(constants, x)`, shaped like `x`, traced only if it is compiled. No derivatives.

    `custom_linear_solve` traces both of its solvers, again under each `vmap`, used or not.
    """
    leaves, inputs = jax.tree.flatten((constants, x))
    result = _deferred(*leaves, function=function, inputs=inputs)
    return jax.tree.unflatten(jax.tree.structure(x), result)


def _deferred_batch(leaves: Sequence, axes: Sequence, *, function: Callable, inputs: Any) -> list:
    in_axes, arguments = _fronted(leaves, axes, inputs)
    return jax.tree.leaves(deferred(jax.vmap(function, (in_axes, 0)), *arguments))


_deferred = unstable.primitive(
    "deferred",
    lambda *leaves, function, inputs: jax.tree.leaves(function(*inputs.unflatten(leaves))),
    lambda *types, inputs, **_: types[inputs.children()[0].num_leaves :],
    _deferred_batch,
    cacheable=False,
)


RESULT = -1
"""The role of a cotangent. That of a direction is the place of its array in the point."""


def by_derivatives(
    derivative: Callable, constants: Any, point: Sequence[Array], like: Array
) -> Array:
    """Zeros shaped like a function's result, which have its derivatives at the point, to any order.

    Each is a form that is linear in one cotangent and some directions, less one of those operands.
    `derivative(like, roles, wanted, constants, *operands)` is given the others, each with its role,
    and returns the gradient in the one that is `wanted`. It need not be differentiable itself.
    """
    leaves, inputs = jax.tree.flatten(constants)
    static = {"derivative": derivative, "inputs": inputs, "like": jax.typeof(like)}
    return _form(*point, *leaves, roles=(), wanted=RESULT, **static)[0]


def _form_run(
    *leaves: Array, derivative: Callable, inputs: Any, like: Any, roles: tuple, wanted: int
) -> list:
    if not roles:
        return [jnp.zeros_like(like)]
    constants = inputs.unflatten(leaves[-inputs.num_leaves :])
    return [derivative(like, roles, wanted, constants, *leaves[: len(roles)])]


def _form_jvp(leaves: Sequence, tangents: Sequence, *, roles: tuple, **static: Any) -> tuple:
    terms = []
    for i, tangent in enumerate(tangents[: -static["inputs"].num_leaves]):
        if is_zero(tangent):
            continue
        if i < len(roles):
            terms += _form(*leaves[:i], tangent, *leaves[i + 1 :], roles=roles, **static)
        else:
            terms += _form(tangent, *leaves, roles=(i - len(roles), *roles), **static)
    result = _form(*leaves, roles=roles, **static)
    return result, [functools.reduce(jnp.add, terms) if terms else unstable.zero_tangent(*result)]


def _form_transpose(
    cotangents: Sequence, *leaves: Any, roles: tuple, wanted: int, **static: Any
) -> list:
    types = list(map(unstable.unknown_type, leaves))
    i = next(i for i, like in enumerate(types) if like is not None)
    static |= {"roles": (*roles[:i], wanted, *roles[i + 1 :]), "wanted": roles[i], "like": types[i]}
    (result,) = _form(*leaves[:i], unstable.as_array(cotangents[0]), *leaves[i + 1 :], **static)
    return [result if j == i else None for j in range(len(leaves))]


def one_by_one(function: Callable, leaves: Sequence, axes: Sequence) -> Any:
    """`vmap` of `function(*leaves)` as a loop, for work that members cannot share."""
    mapped = {i: jnp.moveaxis(leaves[i], at, 0) for i, at in enumerate(axes) if at is not None}
    return jax.lax.map(lambda own: function(*(own.get(i, x) for i, x in enumerate(leaves))), mapped)


_form: Callable = unstable.primitive(
    "derivative_form",
    _form_run,
    lambda *_, like, **__: [like],
    lambda leaves, axes, **static: one_by_one(functools.partial(_form, **static), leaves, axes),
    _form_jvp,
    _form_transpose,
    cacheable=False,
)
