"""Soft maxima that are right at temperature 0 and at −inf, in value and in derivative.

Each reduces the first axis of an array or of `Pieces`. Wherever −inf could meet a product it is
masked twice, before and after: one `where` hides the value but leaves 0 · inf in the gradient.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .elementary import exp, log
from .pieces import Pieces, elementwise, log1p, where
from .primitives import moving, tangent_of


@elementwise
def finite_part(x: Array) -> Array:
    """`x` with 0 in place of −inf."""
    return jnp.where(x == -jnp.inf, 0, x)


def discounted(discount: Array | None, x: Any) -> Any:
    """`γ x` for a finite `x`. None stands for 1."""
    return x if discount is None else discount * x


@elementwise
def scale(factor: Array | None, x: Array) -> Array:
    """`factor · x`, leaving −inf as it is even when the factor is 0. None stands for 1."""
    return x if factor is None else jnp.where(x == -jnp.inf, x, factor * finite_part(x))


@elementwise
def weigh(weight: Array, x: Array) -> Array:
    """`weight · x` as a term of an expectation: what has weight 0 does not count, even −inf."""
    return jnp.where(weight == 0, 0, scale(weight, x))


@elementwise
def log_of(weight: Array) -> Array:
    """The log, with a gradient of 0 at a weight of 0."""
    return jnp.where(weight > 0, jnp.log(jnp.where(weight > 0, weight, 1)), -jnp.inf)


@elementwise
def log_ratio(x: Array, peak: Array, temperature: Array) -> Array:
    """`(x − peak) / temperature`, or 0 above the peak. At temperature 0 it is −inf below it."""
    possible, warm = x > -jnp.inf, temperature > 0
    gap = _at_most_0(jnp.where(possible, x - peak, 0))
    coldness = jnp.where(warm, 1 / jnp.where(warm, temperature, 1), 0)
    return jnp.where(possible & (warm | (gap >= 0)), gap * coldness, -jnp.inf)


def _at_most_0(gap: Array) -> Array:
    """What is tied with the peak counts as the peak, and keeps its derivative."""
    return gap - lax.stop_gradient(jnp.maximum(gap, 0))


@elementwise
def _boltzmann_factor(x: Array, peak: Array, temperature: Array, ties: bool) -> Array:
    """`exp((x − peak)/β)`, which at β = 0 is 1 at the peak and 0 below it.

    It is the exponential of `log_ratio`, with clamps in place of masks so that XLA keeps it in one
    kernel. Only with `ties` may `x` be above the peak.
    """
    limits = jnp.finfo(x.dtype)
    huge, warm = float(limits.max) ** 0.49, temperature > 0
    lowest = -jnp.maximum(huge, 1024 * lax.stop_gradient(temperature))
    gap = jnp.maximum(x - jnp.maximum(peak, limits.min), lowest)
    gap = jnp.where(warm, gap, lax.stop_gradient(gap))  # Or its tangent could overflow.
    coldness = jnp.where(warm, 1 / jnp.maximum(temperature, 1 / huge), huge**2)
    if ties:
        return jnp.where(warm | (gap >= 0), exp(_at_most_0(gap) * (coldness * warm)), 0)
    return exp(gap * coldness)


class Distribution(NamedTuple):
    """Probabilities along the first axis, and their logs, which do not underflow."""

    probability: Any
    log: Any

    @property
    def entropy(self) -> Any:
        """`−Σ p log p`."""
        return self.relative_entropy()

    def relative_entropy(self, weight: Any = None, count: Array | None = None) -> Any:
        """`−Σ p log (p / w)`, where `w = weight / count`. It is minus the KL divergence."""
        surprise = -finite_part(self.log)
        surprise = surprise if weight is None else surprise + finite_part(log_of(weight))
        surprise = surprise if count is None else surprise - jnp.log(count)
        return (self.probability * surprise).sum(0)


def boltzmann(
    x: Any, temperature: Array, weight: Any = None, peak: Any = None, keep: Callable | None = None
) -> Distribution:
    """Probabilities in proportion to `weight · exp(x/β)`. If all of `x` is −inf they are all 0.

    `peak` is their maximum by default. If it is less, all that reach it are tied for the largest.
    The exponentials pass through `keep`, which may store them.
    """
    x = x if weight is None else where(weight > 0, x, -jnp.inf)
    # The peak keeps its derivative, which takes a large common part out of the others' exactly.
    peak = x.max(0) if peak is None else peak
    terms, logs = _boltzmann_factor(x, peak, temperature, True), log_ratio(x, peak, temperature)
    terms = terms if keep is None else keep(terms)
    if weight is not None:
        terms, logs = terms * weight, logs + log_of(weight)
    mass = terms.sum(0)
    mass = where(mass == 0, 1, mass)
    # With one division for all pieces, XLA works the mass out once and not again for each.
    return Distribution(terms * (1 / mass), logs - log(mass))


def lower_bound(
    shares: Distribution, x: Any, temperature: Array, weight: Any = None, count: Array | None = None
) -> Any:
    """`E x − β KL(shares ‖ w)`: at most `soft_maximum`, which `boltzmann`'s shares attain."""
    # Masked by the shares, so that reverse mode need not work `x` out again.
    mean = (shares.probability * where(shares.probability > 0, x, 0)).sum(0)
    return mean + temperature * shares.relative_entropy(weight, count)


def soft_maximum(
    x: Any,
    temperature: Array,
    weight: Any = None,
    count: Array | None = None,
    precise: bool = False,
) -> Any:
    """`β log (Σ weight · exp(x/β) / count)`. With `precise`, the faintest terms count too."""
    return _soft_maximum(precise, x, temperature, weight, count)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _soft_maximum(precise: bool, x: Any, temperature: Array, weight: Any, count: Any) -> Any:
    if weight is not None:
        # The selection keeps XLA from lifting `β log weight` out of loops, as a table a term.
        bonus = where(x > -jnp.inf, temperature, 0) * finite_part(log_of(weight))
        x = where(weight > 0, x + bonus, -jnp.inf)
    peak, rest = _peak_and_rest(x, temperature)
    if precise and count is None:
        return peak + temperature * log1p(rest)
    return peak + temperature * log(1 + rest if count is None else (1 + rest) / count)


@functools.partial(_soft_maximum.defjvp, symbolic_zeros=True)
def _soft_maximum_jvp(precise: bool, primals: tuple, tangents: tuple) -> tuple:
    """The bound is tight, so it has the same derivative. Ties at temperature 0 share it."""
    bound = functools.partial(lower_bound, boltzmann(*primals[:3]))
    return _soft_maximum(precise, *primals), tangent_of(bound, primals, moving(tangents))


def _peak_and_rest(x: Any, temperature: Array) -> tuple[Any, Any]:
    """The largest entry, and `Σ exp((x − peak)/β)` over the others, which saves an exponential."""
    parts = x.parts if isinstance(x, Pieces) else (x,)
    if isinstance(parts[0], Pieces):
        peaks, rests = zip(*(_peak_and_rest(group, temperature) for group in parts), strict=True)
        return Pieces(peaks), Pieces(rests)
    if len(parts[0]) > 1:
        peak = x.max(0)
        top = (x == peak).astype(peak.dtype)
        rest = (_boltzmann_factor(x, peak, temperature, False) - top).sum(0) + (top.sum(0) - 1)
        return peak, jnp.where(peak == -jnp.inf, 0, rest)
    # Selections, since `maximum` and `minimum` would get a second derivative wrong at a tie.
    peak, lower = parts[0][0], []
    for (entry,) in parts[1:]:
        lower.append(jnp.where(entry > peak, peak, entry))
        peak = jnp.where(entry > peak, entry, peak)
    return peak, sum(
        (_boltzmann_factor(x, peak, temperature, False) for x in lower), jnp.zeros_like(peak)
    )


def levelled(x: Any, weight: Any, tie: Any) -> Any:
    """`x` with the possible entries that are within `tie` of the best raised to it.

    Derivatives are kept.
    """
    best = lax.stop_gradient(where(weight > 0, x, -jnp.inf).max(0))
    slope = finite_part(x) - lax.stop_gradient(finite_part(x))
    return where(x > best - tie, best + slope, x)


def tie_tolerance(x: Any, terms: Any, steps: Array | int) -> Array:
    """How far apart equal entries of `x` may come out, after `steps` sums of `terms` of this size.

    Rounding is in proportion to the terms of the best entry, and wanders like a random walk.
    """
    best = x.max(0)
    size = jnp.where(best == -jnp.inf, 0, where(x == best, abs(x) + abs(terms), 0).max(0))
    wander = jnp.minimum(jnp.sqrt(jnp.asarray(steps, best.dtype)), 16)
    return 2 * jnp.finfo(best.dtype).eps * wander * size
