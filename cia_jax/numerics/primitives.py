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
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero
from jax.experimental.layout import Layout, with_layout_constraint
from jax.interpreters import ad, batching, mlir

# Importing it from `jax.extend` adds settings to the key of every `jit`. If that happened while a
# user's function was first being traced, its second call would compile again.
Primitive: Any = type(jax.lax.add_p)


def call_primitive(name: str) -> Any:
    """A primitive that runs its `jaxpr` parameter, and whose other rules are the caller's."""

    def run(*leaves: Array, jaxpr: Any, **_: Any) -> list[Array]:
        return jax.core.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts, *leaves)

    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(run)
    primitive.def_abstract_eval(lambda *_, jaxpr, **__: jaxpr.out_avals)
    mlir.register_lowering(primitive, mlir.lower_fun(run))
    return primitive


def bind(primitive: Any, function: Callable, arguments: tuple, **rules: Any) -> Any:
    """Calls `function(*arguments)`, on pytrees, as one equation of a `call_primitive`."""
    leaves, inputs = jax.tree.flatten(arguments)
    jaxpr, result = jax.make_jaxpr(function, return_shape=True)(*arguments)
    outputs: Any = jax.tree.structure(result)
    params = {"jaxpr": jaxpr, "function": function, "inputs": inputs, "outputs": outputs}
    return outputs.unflatten(primitive.bind(*leaves, **params, **rules))


def is_zero(tangent: Any) -> bool:
    """Whether JAX has marked this tangent as known to be zero."""
    return isinstance(tangent, ad.Zero | SymbolicZero)


def moving(tangents: Any) -> Any:
    """The tangents with None for each that is known to be zero, so that scans can carry them."""
    return jax.tree.map(lambda t: None if is_zero(t) else t, tangents, is_leaf=is_zero)


def tangent_of(function: Callable, primals: tuple, tangents: tuple) -> Any:
    """The tangent of `function(*primals)`. Leaves whose tangent is None cost nothing."""
    tree: Any
    leaves, tree = jax.tree.flatten(primals)
    slopes = tree.flatten_up_to(tangents)
    active = [i for i, slope in enumerate(slopes) if slope is not None]

    def restricted(*changed: Array) -> Any:
        new = dict(zip(active, changed, strict=True))
        return function(*tree.unflatten([new.get(i, leaf) for i, leaf in enumerate(leaves)]))

    return jax.jvp(restricted, [leaves[i] for i in active], [slopes[i] for i in active])[1]


_linear_p = call_primitive("linear_map")


def linear_map(forward: Callable, transpose: Callable, constants: Any, x: Any) -> Any:
    """`forward(constants, x)`, linear in `x`, whose adjoint is `transpose(constants, y)`."""
    return bind(_linear_p, forward, (constants, x), transpose=transpose)


def _linear_jvp(primals: Sequence, tangents: Sequence, **params: Any) -> tuple[list, list]:
    constants, x = params["inputs"].unflatten(primals)
    d_constants, dx = params["inputs"].unflatten(tangents)
    forward, terms = params["function"], []
    if jax.tree.leaves(moving(dx)):
        dx = jax.tree.map(ad.instantiate_zeros, dx, is_leaf=is_zero)
        terms.append(_linear_p.bind(*jax.tree.leaves((constants, dx)), **params))
    if jax.tree.leaves(moving(d_constants)):
        # An infinite term stays infinite however its coefficient moves.
        x = jax.tree.map(lambda x: jnp.where(jnp.isinf(x), 0, x), x)
        slope = tangent_of(lambda c: forward(c, x), (constants,), (moving(d_constants),))
        terms.append(jax.tree.leaves(slope))
    summed = [functools.reduce(jnp.add, parts) for parts in zip(*terms, strict=True)]
    return _linear_p.bind(*primals, **params), summed


def _linear_transpose(cotangents: Sequence, *leaves: Any, **params: Any) -> list:
    constants, _ = params["inputs"].unflatten(leaves)
    forward, transpose = params["function"], params["transpose"]
    y = [ad.instantiate_zeros(cotangent) for cotangent in cotangents]
    result = jax.tree.leaves(linear_map(transpose, forward, constants, y))
    return [None] * (len(leaves) - len(result)) + result


def _fronted(leaves: Sequence, axes: Sequence, inputs: Any) -> tuple[Any, tuple]:
    """The mapped axes of the constants, and `(constants, x)` with those first and `x` mapped."""
    first, at = next(pair for pair in zip(leaves, axes, strict=True) if pair[1] is not None)
    size, mesh_axis = first.shape[at], jax.typeof(first).sharding.spec[at]
    n_constants = inputs.children()[0].num_leaves
    mapped = [0 if i >= n_constants or axis is not None else None for i, axis in enumerate(axes)]
    fronted = [
        x if to is None else batching.bdim_at_front(x, axis, size, mesh_axis)
        for x, axis, to in zip(leaves, axes, mapped, strict=True)
    ]
    return inputs.unflatten(mapped)[0], inputs.unflatten(fronted)


def _linear_batch(leaves: Sequence, axes: Sequence, **params: Any) -> tuple[list, list]:
    in_axes, arguments = _fronted(leaves, axes, params["inputs"])
    forward, transpose = (jax.vmap(params[f], (in_axes, 0)) for f in ("function", "transpose"))
    result = jax.tree.leaves(linear_map(forward, transpose, *arguments))
    return result, [0] * len(result)


ad.primitive_jvps[_linear_p] = _linear_jvp
ad.primitive_transposes[_linear_p] = _linear_transpose
batching.primitive_batchers[_linear_p] = _linear_batch

_deferred_p = Primitive("deferred")
_deferred_p.multiple_results = True


def deferred(function: Callable, constants: Any, x: Any) -> Any:
    """`function(constants, x)`, shaped like `x`, traced only if it is compiled. No derivatives.

    `custom_linear_solve` traces both of its solvers, again under each `vmap`, used or not.
    """
    leaves, inputs = jax.tree.flatten((constants, x))
    result = _deferred_p.bind(*leaves, function=function, inputs=inputs)
    return jax.tree.unflatten(jax.tree.structure(x), result)


def _run_deferred(*leaves: Array, function: Callable, inputs: Any) -> list[Array]:
    return jax.tree.leaves(function(*inputs.unflatten(leaves)))


def _deferred_batch(leaves: Sequence, axes: Sequence, **params: Any) -> tuple[list, list]:
    axes_of_constants, arguments = _fronted(leaves, axes, params["inputs"])
    mapped = jax.vmap(params["function"], (axes_of_constants, 0))
    result = jax.tree.leaves(deferred(mapped, *arguments))
    return result, [0] * len(result)


_deferred_p.def_impl(_run_deferred)
_deferred_p.def_abstract_eval(lambda *avals, inputs, **_: avals[inputs.children()[0].num_leaves :])
mlir.register_lowering(_deferred_p, mlir.lower_fun(_run_deferred), cacheable=False)
batching.primitive_batchers[_deferred_p] = _deferred_batch

_trilinear_p = Primitive("trilinear")


def trilinear(contract: Callable, constants: Any, operands: Sequence, wanted: int) -> Array:
    """The gradient in `operands[wanted]` of a form that is linear in each of its three operands.

    `contract(like, constants, operands)` computes it, and need not be differentiable: every
    derivative is another such gradient. It is given None for the wanted operand, and its type.
    """
    like = jax.typeof(operands[wanted])
    leaves, inputs = jax.tree.flatten(constants)
    others = [x for i, x in enumerate(operands) if i != wanted]
    params = {"contract": contract, "inputs": inputs, "wanted": wanted, "like": like}
    return _trilinear_p.bind(*others, *leaves, **params)


def _run_trilinear(
    *leaves: Array, contract: Callable, inputs: Any, wanted: int, like: Any
) -> Array:
    operands = [*leaves[:wanted], None, *leaves[wanted:2]]
    return contract(like, inputs.unflatten(leaves[2:]), operands)


def _trilinear_jvp(leaves: Sequence, tangents: Sequence, **params: Any) -> tuple[Array, Any]:
    terms = [
        _trilinear_p.bind(*leaves[:i], tangents[i], *leaves[i + 1 :], **params)
        for i in (0, 1)
        if not is_zero(tangents[i])
    ]
    return _trilinear_p.bind(*leaves, **params), functools.reduce(jnp.add, terms)


def _trilinear_transpose(cotangent: Any, *leaves: Any, wanted: int, **params: Any) -> list:
    unknown = int(ad.is_undefined_primal(leaves[1]))
    operands = [*leaves[:wanted], ad.instantiate_zeros(cotangent), *leaves[wanted:2]]
    slot = unknown + (unknown >= wanted)
    params |= {"wanted": slot, "like": operands.pop(slot).aval}
    result = _trilinear_p.bind(*operands, *leaves[2:], **params)
    return [result if i == unknown else None for i in range(len(leaves))]


def _trilinear_batch(leaves: Sequence, axes: Sequence, **params: Any) -> tuple[Array, int]:
    def one(mapped: dict[int, Array]) -> Array:
        return _trilinear_p.bind(*(mapped.get(i, x) for i, x in enumerate(leaves)), **params)

    mapped = {i: jnp.moveaxis(leaves[i], at, 0) for i, at in enumerate(axes) if at is not None}
    return jax.lax.map(one, mapped), 0


_trilinear_p.def_impl(_run_trilinear)
_trilinear_p.def_abstract_eval(lambda *_, like, **__: like)
mlir.register_lowering(_trilinear_p, mlir.lower_fun(_run_trilinear, False), cacheable=False)
ad.primitive_jvps[_trilinear_p] = _trilinear_jvp
ad.primitive_transposes[_trilinear_p] = _trilinear_transpose
batching.primitive_batchers[_trilinear_p] = _trilinear_batch

_flip_p = Primitive("flip")


def flip(x: Array) -> Array:
    """The transpose of the last two axes, as a copy of its own.

    On a CPU, XLA would fuse it into its neighbours as a strided loop that runs ten times slower.
    """
    return _flip_p.bind(x) if min(x.shape[-2:]) >= 8 else x.mT


def _flip_by_copy(x: Array) -> Array:
    if x.size < 2**14:
        return x.mT
    rows = Layout(major_to_minor=tuple(range(x.ndim)))
    return with_layout_constraint(with_layout_constraint(x, rows).mT, rows)


_flip_p.def_impl(jnp.matrix_transpose)
_flip_p.def_abstract_eval(lambda x: jax.make_jaxpr(jnp.matrix_transpose)(x).out_avals[0])
mlir.register_lowering(_flip_p, mlir.lower_fun(jnp.matrix_transpose, multiple_results=False))
mlir.register_lowering(_flip_p, mlir.lower_fun(_flip_by_copy, multiple_results=False), "cpu")
ad.deflinear2(_flip_p, lambda cotangent, _: [flip(cotangent)])
batching.primitive_batchers[_flip_p] = lambda xs, axes: (flip(jnp.moveaxis(xs[0], axes[0], 0)), 0)


@custom_vmap
def anywhere(flags: Array) -> Array:
    """`any`, over `vmap`'s axes too, so that a `cond` on the result still skips a branch."""
    return flags.any()


@anywhere.def_vmap
def _anywhere_mapped(size: int, mapped: list[bool], flags: Array) -> tuple[Array, bool]:
    return anywhere(flags), False


@custom_vmap
def write_row(table: Array, row: Array, step: Array) -> Array:
    """`table` with `row` at `[..., step, :]`. Under `vmap`, JAX's own update would be a scatter."""
    return jax.lax.dynamic_update_index_in_dim(table, row, step, table.ndim - 2)


@write_row.def_vmap
def _write_row_mapped(size: int, mapped: list[bool], *operands: Array) -> tuple[Array, bool]:
    table, row = (
        x if is_mapped else jnp.broadcast_to(x, (size, *x.shape))
        for x, is_mapped in zip(operands[:2], mapped, strict=False)
    )
    return write_row(table, row, operands[2]), True
