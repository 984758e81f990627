"""Sums along a chain: returns, visits and derivatives, accurate at each state on its own scale."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..numerics.compensated import common_part, two_sum
from ..numerics.control_flow import anywhere
from ..numerics.reductions import maxima, sums
from . import linear
from .chain import Chain
from .options import Options
from .residual import precision

# Each pass of the refinement is solved until this much of the residual is left.
_REDUCTION = 1e-4
_MOST_DIRECT_PASSES = 24
# Summed along a chain, changes in x can be this many times its scale.
_MARGIN = 8
# With no discount, visits are resolved as if episodes lasted up to this many steps.
_LONGEST = 1e6


class Sum(NamedTuple):
    """`x = rest + level`.

    At discount 0.9999 what all states share is 10,000 times the differences that move a policy.
    Keeping it apart saves their digits, in both directions of differentiation.
    """

    rest: Array
    level: Array
    """`[L]`."""
    scale: Array | None = None
    """On a right-hand side that is only a correction, the size of the one that it corrects."""


def expected_sum(
    chain: Chain, b: Array, solve: Callable[[Sum, bool], Sum], scale: Array | None = None
) -> Sum:
    """`Σ Pᵗ b`, differentiable to any order. `solve` is `refined` or stands for it."""

    # As one array, since jax 0.10 cannot differentiate a right-hand side with a constant leaf.
    def packed(rest: Array, level: Array) -> Array:
        return jnp.concatenate([rest, level[None], *[jnp.zeros_like(rest)] * (scale is not None)])

    def product(x: Array) -> Array:
        return packed(
            chain.drop(x[:size])[0] + chain.exit_probability * x[size], jnp.zeros_like(x[size])
        )

    def solver(transposed: bool, _: Callable, b: Array) -> Array:
        own = None if scale is None or transposed else b[size + 1 :]
        return packed(*solve(Sum(b[:size], b[size], own), transposed)[:2])

    # The scale travels with b, so that a derivative's own solve gets none.
    size, solvers = len(b), (functools.partial(solver, way) for way in (False, True))
    extra = [] if scale is None else [lax.stop_gradient(scale)]
    x = lax.custom_linear_solve(
        product, jnp.concatenate([b, jnp.zeros_like(b[:1]), *extra]), *solvers
    )
    return Sum(x[:size], x[size])


class _Refinement(NamedTuple):
    high: Array
    low: Array
    residual: Array
    size: Array
    """Of the terms that have been taken from the residual."""
    exact: Array
    """`[L]`: whether the host has solved it to more digits than are needed."""
    passes: Array
    direct_passes: Array
    effort: linear.Effort


def refined(
    chain: Chain, options: Options, patience: Array | float, given: Sum, transposed: bool
) -> Sum:
    """Solves `(I − P) x = b` or its transpose. A lane that cannot be resolved is NaN.

    Transposed, `given.level` is the sum of `given.rest`, known to more digits.
    """
    b, schedule = given.rest, chain.dynamics.storage.schedule
    attempt, limits = linear.inverse(chain, options.linear_solver), jnp.finfo(b.dtype)
    zero, effort = jnp.zeros_like(b), linear.Effort.none(patience)
    if schedule is not None and schedule.shallow:
        return Sum(attempt(b, zero, 0, 0, effort, transposed).x, zero[0])
    # Another pass costs little with dense factors, so they go on a little further.
    tolerance: Array | float = precision(b.dtype) * (1 if options.linear_solver == "dense" else 4)
    if transposed:
        tolerance *= jnp.maximum(chain.exit_probability.min(0), 1 / _LONGEST)

    merged = chain.merged()

    def goal(s: _Refinement) -> Array:
        return tolerance * s.size + 4 * limits.tiny

    def excess(s: _Refinement) -> Array:
        return sums(jnp.maximum(jnp.abs(s.residual) - goal(s), 0))[0]

    def refine(s: _Refinement) -> _Refinement:
        source = jnp.where((excess(s) > 0) & (jnp.abs(s.residual) > goal(s) / 2), s.residual, 0)
        budget = options.max_iterations - s.effort.spent
        step = attempt(source, goal(s) / 2, _REDUCTION, budget, s.effort, transposed)
        exact = step.host_error <= max(limits.eps, 1e-10)
        high, low = two_sum(s.high, step.x)
        high, low = two_sum(high, low + s.low + jnp.where(exact, step.low, 0))
        taken, size = merged.net_outflow(step.x) if transposed else merged.drop(step.x)
        residual = jnp.where(exact, s.residual - source, s.residual - taken)
        residual = jnp.where(step.host_error > 0.1, jnp.nan, residual)
        if transposed:
            residual += (s.passes == 0) * _conserving(chain, given, high, residual)
        size = s.size + (size + limits.eps * jnp.abs(step.x)) / _MARGIN
        direct = s.direct_passes + (step.effort.spent == s.effort.spent)
        return _Refinement(
            high, low, residual, size, s.exact | exact, s.passes + 1, direct, step.effort
        )

    def going(s: _Refinement) -> Array:
        affordable = (s.effort.spent < options.max_iterations) & (
            s.direct_passes < _MOST_DIRECT_PASSES
        )
        return anywhere((excess(s) > 0) & affordable)

    count = jnp.int32(0)
    size = jnp.abs(b) + (0 if given.scale is None else given.scale)
    start = _Refinement(zero, zero, b, size, zero[0] != 0, count, count, effort)
    end = lax.while_loop(going, refine, start)
    # On jax 0.10, a maximum inside a large sum drops NaN, so that is looked for separately.
    ok = (excess(end) == 0) & jnp.isfinite(end.residual).all(0)
    if transposed:
        return Sum(jnp.where(ok, end.high, jnp.nan), zero[0])
    # Terms that dwarf b would hide any residual in their rounding.
    terms, given_size = maxima(end.size, size)
    ok &= end.exact | (_MARGIN * limits.eps * terms <= 4e-3 * given_size)
    level = common_part(end.high)
    return Sum(jnp.where(ok, (end.high - level) + end.low, jnp.nan), level)


def _conserving(chain: Chain, given: Sum, mass: Array, residual: Array) -> Array:
    """The change to the residual, within the rounding of b, that gives b its true sum.

    It matters where sources and sinks cancel: the rounding of their sum would live on for as many
    steps as an episode lasts.
    """
    size, stopping = jnp.abs(given.rest), chain.exit_probability * mass
    whole = size.sum(0)
    share = (given.level - stopping.sum(0) - residual.sum(0)) / whole
    cancels = jnp.abs(stopping).sum(0) < whole / 16
    return jnp.where(cancels & (jnp.abs(share) < 64 * jnp.finfo(size.dtype).eps), share * size, 0)
