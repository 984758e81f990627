"""Branches and loops that suit `vmap` and accelerators.

On an accelerator, the host must wait for the device to read the flag of a branch, or of a loop
whose length depends on the data. That takes longer than most kernels.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .hoisting import hoisted
from .unstable import custom_vmap

# On an accelerator, the iterations between two flags.
_BLOCK = 16


@custom_vmap
def anywhere(flags: Array) -> Array:
    """`any`, over `vmap`'s axes too, so that a `cond` on the result still skips a branch."""
    return flags.any()


anywhere.def_vmap(lambda size, mapped, flags: (anywhere(flags), False))


def on_cpu() -> Array:
    """Whether this is being compiled for a CPU. To XLA it is a constant."""
    return lax.platform_dependent(cpu=lambda: True, default=lambda: False)


def if_any(flags: Array, general: Callable, quick: Callable, *operands: Array) -> Any:
    """`general(*operands)` if any flag is set, and otherwise `quick(*operands)`."""
    return _branch(anywhere(flags), general, quick, *operands)


def shortcut_unless(flags: Array, general: Callable, quick: Callable, *operands: Array) -> Any:
    """`if_any` on a CPU. An accelerator always runs `general`, and so reads no flag."""
    return _branch(anywhere(flags) | ~on_cpu(), general, quick, *operands)


def unfused(function: Callable, *operands: Any) -> Any:
    """`function(*operands)`, which on a CPU is not fused with what computes the operands."""
    function = jax.jit(function)  # So that it is traced once.
    like = jax.eval_shape(function, *operands)
    always = lax.optimization_barrier(True) | ~on_cpu()
    return lax.cond(always, function, lambda *_: jax.tree.map(jnp.zeros_like, like), *operands)


def stored(x: Any) -> Any:
    """`x`, which on a CPU is computed once, and not again in each kernel that reads it."""
    return unfused(_same, x)


def _same(x: Any) -> Any:
    return x


def _branch(flag: Array, general: Callable, quick: Callable, *operands: Array) -> Any:
    # Without the barrier XLA may run both sides, since it takes any reduction for cheap.
    def guarded(*operands: Array) -> Any:
        return general(*operands) + lax.optimization_barrier(0)

    return lax.cond(flag, guarded, quick, *operands)


def iterated(step: Callable[[Array], Array], x: Array, count: Array | int) -> Array:
    """`step` applied `count` times. A traced count must come from `in_blocks`."""
    step = hoisted(step, x)

    def run(x: Array, count: Array | int) -> Array:
        return lax.fori_loop(0, count, jax.named_scope("iteration")(lambda _, x: step(x)), x)

    if isinstance(count, int):
        return run(x, count) if count else x
    return lax.fori_loop(0, count // _block(), lambda _, x: run(x, _block()), x)


def in_blocks(count: Array) -> Array:
    """The count, rounded up to what `iterated` does between two flags."""
    return -(-count // _block()) * _block()


def _block() -> Array:
    return jnp.where(on_cpu(), jnp.int32(1), jnp.int32(_BLOCK))


def settle(update: Callable[[Array], Array], start: Array) -> Array:
    """The fixed point of an update that only ever sets flags, or only ever clears them."""

    def advance(state: tuple[Array, Array]) -> tuple[Array, Array]:
        new = iterated(update, state[0], _block())
        return new, anywhere(new != state[0])

    return lax.while_loop(lambda state: state[1], advance, (start, jnp.array(True)))[0]
