"""Turning users' input into arrays, and saying exactly what is wrong with it."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..numerics.unstable import is_traced

ROW_TOLERANCE = 1e-4


class Rule(NamedTuple):
    """What the entries of one kind of array may be. `accepts` works on NumPy and traced arrays."""

    accepts: Callable[[Any], Any]
    expected: str
    stand_in: float


REWARD = Rule(lambda x: x < np.inf, "finite or -inf", 0.0)
WEIGHT = Rule(lambda x: (x >= 0) & (x < np.inf), "finite and not negative", 1.0)
POSITIVE = Rule(lambda x: (x > 0) & (x < np.inf), "finite and above 0", 1.0)
FINITE = Rule(lambda x: abs(x) < np.inf, "finite", 0.0)
FRACTION = Rule(lambda x: (x >= 0) & (x <= 1), "between 0 and 1", 0.5)
FLAG = Rule(lambda x: (x == 0) | (x == 1), "true or false", 0.0)


def is_known(x: Any) -> bool:
    """Whether the host can read `x` now: it is neither traced nor spread over other hosts."""
    leaves = jax.tree.leaves(x)
    return not is_traced(leaves) and all(getattr(x, "is_fully_addressable", True) for x in leaves)


def on_device(x: Any, sharding: Any = None) -> Any:
    """`jax.device_put`, whose result stays known even while a function is being traced."""
    with jax.ensure_compile_time_eval():
        return jax.device_put(x, sharding)


def as_array(name: str, x: Any) -> Any:
    """A JAX array as it is, and anything else as a NumPy array of real numbers."""
    try:
        array = x if isinstance(x, Array) else jnp.asarray(x) if is_traced(x) else np.asarray(x)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array: {error}") from None
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        raise ValueError(f"{name} must hold real numbers, but has type {array.dtype}")
    return array


def float_type(*inputs: Any) -> np.dtype:
    """The widest float type among the inputs, or JAX's default. Python numbers have no say."""
    types = [
        x.dtype
        for x in inputs
        if isinstance(x, Array | np.ndarray | np.generic)
        and jnp.issubdtype(x.dtype, jnp.floating)
        and not getattr(x, "weak_type", False)
    ]
    widest = np.float32 if types and all(t.itemsize <= 4 for t in types) else np.float64
    return jax.dtypes.canonicalize_dtype(widest)


def place(name: str, index: Sequence[int], axes: Sequence[str]) -> str:
    """Names an entry, as in "reward at state 3, action 1 of batch member (2,)"."""
    n_batch = len(index) - len(axes)
    where = ", ".join(f"{axis} {i}" for axis, i in zip(axes, index[n_batch:], strict=True))
    member = f" of batch member {tuple(int(i) for i in index[:n_batch])}" if n_batch else ""
    return f"{name}{' at ' if where else ''}{where}{member}"


def first(flags: np.ndarray) -> tuple[Any, ...]:
    """The index of the first true entry."""
    return np.unravel_index(np.argmax(flags), flags.shape)


def require(name: str, x: Any, rule: Rule, axes: Sequence[str] = ()) -> None:
    """Raises `ValueError` at the first entry of a known array that breaks the rule."""
    if is_known(x):
        values = np.asarray(x)
        if rule is FLAG and values.dtype == bool:
            return
        ok = np.asarray(rule.accepts(values))
        if not ok.all():
            index = first(~ok)
            raise ValueError(
                f"{place(name, index, axes)} is {values[index]!s}, but must be {rule.expected}"
            )


def require_shape(name: str, x: Any, axes: dict[str, int]) -> None:
    """Raises `ValueError` unless the last axes of `x` have the given sizes."""
    if x.shape[max(x.ndim - len(axes), 0) :] != tuple(axes.values()):
        raise ValueError(
            f"{name} has shape {x.shape}, but must be [..., {', '.join(axes)}]"
            f" = [..., {', '.join(map(str, axes.values()))}]"
        )


def checked(name: str, x: Any, rule: Rule, axes: dict[str, int], dtype: Any) -> Array:
    """`x` on the device as `dtype`, once its shape and entries have been checked."""
    x = as_array(name, x)
    require_shape(name, x, axes)
    require(name, x, rule, list(axes))
    if isinstance(x, Array):
        return x if x.dtype == dtype and not x.weak_type else jnp.asarray(x, dtype)
    # A copy, because JAX may share a NumPy buffer that its owner goes on to change.
    with np.errstate(over="ignore"):
        narrowed = np.array(x, dtype)
    if narrowed.itemsize < x.itemsize and (lost := np.isinf(narrowed) & np.isfinite(x)).any():
        index = first(lost)
        raise ValueError(f"{place(name, index, list(axes))} is {x[index]}, too large for {dtype}")
    return on_device(narrowed)


def weights(name: str, x: Any, rule: Rule, axes: dict[str, int], dtype: Any) -> Array:
    """`checked` for numbers whose logarithm is taken, so that none above 0 may underflow."""
    result = checked(name, x, rule, axes, dtype)
    if is_known(x):
        values = np.asarray(x)
        if (lost := (values > 0) & (values < np.finfo(dtype).tiny)).any():
            index = first(lost)
            raise ValueError(
                f"{place(name, index, list(axes))} is {values[index]!s}, which {dtype} would take"
                f" for 0{_wider(dtype)}"
            )
    return result


def kept_possible(rounded: np.ndarray, given: Any) -> np.ndarray:
    """Raises, in place, each positive probability that XLA would flush to 0. It is then *faint*.

    That moves a mean by nothing. Whatever can magnify a rare outcome must look for faint ones.
    """
    least = np.finfo(rounded.dtype).tiny
    np.copyto(rounded, least, where=(rounded < least) & (given > 0))
    return rounded


def is_faint(probability: Any) -> Any:
    """The entries whose size may have been lost, with room for having been normalised again."""
    return (probability > 0) & (probability < 2 * np.finfo(probability.dtype).tiny)


@jax.jit
def _any_faint(probability: Array) -> Array:
    return is_faint(probability).any()


def faint_entry(name: str, x: Any, axes: Sequence[str]) -> str | None:
    """What to tell the user of the first faint entry, if `x` is known and has one."""
    if x is None or not is_known(x):
        return None
    # NumPy would take ten times as long over a large model as an accelerator takes to solve it.
    with jax.ensure_compile_time_eval():
        if not (_any_faint(x) if x.size > 2**20 else is_faint(np.asarray(x)).any()):
            return None
    faint = is_faint(np.asarray(x))
    return (
        f"{place(name, first(faint), axes)} is above 0 but under {2 * np.finfo(x.dtype).tiny:.2g},"
        f" too small for {x.dtype}. Set such entries to 0 if they do not matter{_wider(x.dtype)}"
    )


def _wider(dtype: Any) -> str:
    return "" if dtype == np.float64 else "; to keep so small a number, use float64 throughout"


def normalised(
    name: str,
    x: Any,
    sums: np.ndarray,
    axes: Sequence[str],
    dtype: Any,
    *,
    empty_ok: bool,
    row: Any = None,
) -> Array:
    """Known probabilities divided by their `sums`, which must be near 1 or, if allowed, 0.

    `row` gives each entry's place among the flattened sums, when rows are not the last axis.
    """
    bad = (np.abs(sums - 1) > ROW_TOLERANCE) & ~(empty_ok & (sums == 0))
    if bad.any():
        index = first(bad)
        raise ValueError(f"{place(name, index, axes)} sums to {sums[index]:.6g}, not 1")
    values, divisor = np.asarray(x), np.where(sums == 0, 1, sums)
    divisor = divisor[..., None] if row is None else divisor.reshape(*sums.shape[:-2], -1)[..., row]
    result = np.divide(values, divisor, out=np.empty(values.shape, dtype), casting="same_kind")
    result = kept_possible(result, values)
    return on_device(result, x.sharding if getattr(x, "committed", False) else None)


def distribution(name: str, x: Any, axes: dict[str, int], dtype: Any) -> Array:
    """Probabilities along the last axis. Known ones are normalised, and traced ones are not."""
    probability = checked(name, x, WEIGHT, axes, dtype)
    if not is_known(x):
        return probability
    sums = np.asarray(x).sum(-1, dtype=np.float64)
    return normalised(name, x, sums, list(axes)[:-1], dtype, empty_ok=False)


def indices(name: str, x: Any, size: int | None, axes: Sequence[str]) -> np.ndarray:
    """`x` as a concrete table of whole numbers from 0, below `size` if that is given."""
    if is_traced(x):
        raise ValueError(
            f"{name} is an index table, so it must be concrete: build it outside jit, vmap and"
            " grad, or with NumPy"
        )
    table = np.asarray(as_array(name, x))
    if table.ndim != len(axes):
        raise ValueError(f"{name} has shape {table.shape}, but must be [{', '.join(axes)}]")
    limit = 2**62 if size is None else size
    expected = "a whole number from 0" + ("" if size is None else f" to {size - 1}")
    is_integer = table.dtype.kind != "f"

    def accepts(x: np.ndarray) -> np.ndarray:
        return (x >= 0) & (x < limit) & (is_integer or x == np.floor(x))

    require(
        name,
        table.view(np.int8) if table.dtype == bool else table,
        Rule(accepts, expected, 0),
        axes,
    )
    return table if table.dtype.kind == "i" else table.astype(np.int64)


def count(name: str, n: Any, least: int) -> int:
    """`n` as a Python integer of at least `least`."""
    if is_traced(n):
        raise ValueError(f"{name} sets the size of arrays, so it must be a Python integer")
    try:
        if not isinstance(n, bool) and operator.index(n) >= least:
            return operator.index(n)
    except TypeError:
        pass
    raise ValueError(f"{name} is {n!r}, but must be an integer of at least {least}")


def batched_fields(record: Any) -> dict[str, tuple[Any, Rule, int]]:
    """Each `batched` array that a record has, with its rule and the number of its own axes."""
    return {
        name: (x, rule, len(record.outcome_axes) if own is None else own)
        for name, rule, own in _declared(type(record))  # type: ignore[arg-type]
        if (x := getattr(record, name)) is not None
    }


@functools.cache
def _declared(kind: type) -> list[tuple[str, Rule, int | None]]:
    fields = [field for field in dataclasses.fields(kind) if "rule" in field.metadata]
    return [(field.name, field.metadata["rule"], field.metadata["axes"]) for field in fields]


def batch_shapes(*records: Any) -> dict[str, tuple[int, ...]]:
    """The leading axes of those arrays, under the names that users gave them."""
    return {
        name.removeprefix("given_"): x.shape[: x.ndim - own]
        for record in records
        for name, (x, _, own) in batched_fields(record).items()
        if name != "exit_probability"
    }


def batch_shape(shapes: dict[str, tuple[int, ...]]) -> tuple[int, ...]:
    """The shape that the named batch shapes broadcast to."""
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        listed = ", ".join(f"{name} {shape}" for name, shape in shapes.items() if shape)
        raise ValueError(
            f"the batch shapes do not broadcast: {listed}. For every combination, give each its"
            " own axis, as in temperature[:, None]"
        ) from None


def key(x: Any) -> Array:
    """`x` as one typed random key."""
    if getattr(x, "shape", None) == (2,) and x.dtype == np.uint32:
        return jax.random.wrap_key_data(x)
    if isinstance(x, Array) and x.shape == () and jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return x
    raise ValueError(f"key must be one key from jax.random.key(seed), not {type(x).__name__}")
