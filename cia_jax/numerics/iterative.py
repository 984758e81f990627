"""Solving `x = b + P x` by repeated products with a substochastic P, in every lane at once."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .compensated import rounded
from .control_flow import anywhere, iterated
from .hoisting import hoisted
from .reductions import maxima, sums

# Products between two looks at the residual. A look costs about three.
_BLOCK = 16
_SCALES = 1e-4


class _Iterate(NamedTuple):
    x: Array
    residual: Array
    step: Array
    """The last change in `x`."""
    effect: Array
    """What that took off the residual."""
    excess: Array
    """`[L]`: how far the residual is from its goal."""
    spent: Array


def series_of(product: Callable[[Array], Array]) -> Callable:
    """A function `(b, count)` that gives `x = b + P b + …` to so many terms, and `x − P x`."""

    def series(b: Array, count: int) -> tuple[Array, Array]:
        x = iterated(lambda x: b + product(x), b, count - 1)
        return x, x - product(x)

    return series


def iterate(
    series: Callable,
    b: Array,
    goal: Array,
    reduction: Array | float,
    budget: Array,
    transposed: bool,
) -> tuple[Array, Array, Array]:
    """`x` for `b` `[S, L]`, the lanes that were solved, and the products that were spent.

    A lane is solved when the residual's excess over each state's `goal` has shrunk by `reduction`.
    After a block of the plain series, the conjugate residual method combines its step with the one
    before. That is kept only where it does better than the series, in the norm that P never
    stretches. So it cannot break down, and it removes slow modes in a few blocks.
    """

    def excess(residual: Array) -> Array:
        return sums(jnp.maximum(jnp.abs(residual) - goal, 0))[0]

    def advance(s: _Iterate) -> _Iterate:
        summed, effect = series(s.residual, _BLOCK)
        plain, size = s.residual - effect, abs(summed) + abs(s.step)
        more, again = _least_squares(effect, s.effect, plain)
        # No norm sees the states of a far smaller scale, which the combination could blow up.
        bolder = jnp.where(size > _SCALES * maxima(size)[0], more * summed + again * s.step, 0)
        bolder, its_effect = series(rounded(bolder), 1)
        better = _shorter(abs(plain - its_effect), abs(plain), transposed)
        step = jnp.where(better, summed + bolder, summed)
        effect = jnp.where(better, effect + its_effect, effect)
        residual = s.residual - effect
        return _Iterate(s.x + step, residual, step, effect, excess(residual), s.spent + _BLOCK)

    # In units of b, so that squares neither overflow nor vanish.
    unit = jnp.maximum(sums(jnp.abs(b))[0], jnp.finfo(b.dtype).tiny * 2**10)
    b, goal, zero = b / unit, goal / unit, jnp.zeros_like(b)
    start = _Iterate(zero, b, zero, zero, excess(b), jnp.int32(0))
    enough = reduction * start.excess
    end = lax.while_loop(
        lambda s: anywhere((s.excess > enough) & (s.spent < budget)), hoisted(advance, start), start
    )
    return unit * end.x, end.excess <= enough, end.spent


def _shorter(u: Array, v: Array, in_sum: bool) -> Array:
    """`[L]`: whether `u` is less than `v` in sum, or else in maximum."""
    if in_sum:
        return jnp.less(*sums(u, v))
    # Counted, since XLA would compute a costly `u` inside its maximum, with no vector arithmetic.
    return sums(jnp.where(u < maxima(v)[0], 0, jnp.ones_like(u)))[0] == 0


def _least_squares(u: Array, v: Array, target: Array) -> tuple[Array, Array]:
    """The multiples of `u` and `v` whose sum is nearest the target. `v` may be 0."""
    uu, uv, vv, ut, vt = sums(u * u, u * v, v * v, u * target, v * target)
    along = uv / uu
    across = vv - along * uv
    second = jnp.where(across > 1e-5 * vv, (vt - along * ut) / across, 0)
    return ut / uu - along * second, second
