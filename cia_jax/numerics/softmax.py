"""Soft maxima that are right at temperature 0 and at −inf, in value and in derivative.

Wherever −inf could meet a product it is masked twice, before and after: one `where` hides the
value but would still leave 0 · inf in the gradient.
"""

import math

import jax.numpy as jnp
from jax import Array, lax

from .pieces import Pieces, each, largest, total


def finite_part(x: Array) -> Array:
    """`x` with 0 in place of −inf."""
    return jnp.where(x == -jnp.inf, 0, x)


def scale(factor: Array | None, x: Array) -> Array:
    """`factor · x`, leaving −inf as it is even when the factor is 0. None stands for 1."""
    return x if factor is None else jnp.where(x == -jnp.inf, x, factor * finite_part(x))


def weigh(weight: Array, x: Array) -> Array:
    """`weight · x` as a term of an expectation: what has weight 0 does not count, even −inf."""
    return jnp.where(weight == 0, 0, scale(weight, x))


def log_ratio(x: Array, peak: Array, temperature: Array) -> Array:
    """`(x − peak) / temperature`, or 0 above the peak. At temperature 0 it is −inf below it."""
    possible, warm = x > -jnp.inf, temperature > 0
    gap = _at_most_0(jnp.where(possible, x - peak, 0))
    coldness = jnp.where(warm, 1 / jnp.where(warm, temperature, 1), 0)
    return jnp.where(possible & (warm | (gap >= 0)), gap * coldness, -jnp.inf)


def _at_most_0(gap: Array) -> Array:
    """What is tied with the peak counts as the peak, and keeps its derivative."""
    return gap - lax.stop_gradient(jnp.maximum(gap, 0))


def _ratio(x: Array, peak: Array, temperature: Array, *, ties: bool = False) -> Array:
    """`exp(log_ratio(...))`, with clamps in place of masks so that XLA keeps it in one kernel.

    Only with `ties` may `x` be above the peak.
    """
    limits = jnp.finfo(x.dtype)
    huge, warm = float(limits.max) ** 0.49, temperature > 0
    gap = jnp.maximum(x - jnp.maximum(peak, limits.min), -huge)
    gap = jnp.where(warm, gap, lax.stop_gradient(gap))  # Or its tangent could overflow.
    coldness = jnp.where(warm, 1 / jnp.maximum(temperature, 1 / huge), huge**2)
    if ties:
        return jnp.where(warm | (gap >= 0), jnp.exp(_at_most_0(gap) * (coldness * warm)), 0)
    return jnp.exp(gap * coldness)


def peak_and_mass(xs: Pieces, weights: Pieces | None, temperature: Array) -> tuple[Array, Array]:
    """Writes `Σ w exp(x/β)` as `mass · exp(peak/β)`. Weights are positive; None is 1."""
    peak = largest(xs)
    terms = [_ratio(x, peak, temperature) for x in xs]
    mass = total(terms if weights is None else each(jnp.multiply, weights, terms))
    return peak, jnp.where(peak == -jnp.inf, 1, mass)


def soft_maximum(
    xs: Pieces, weights: Pieces | None, temperature: Array, count: Array | None = None
) -> Array:
    """`β log (Σ w exp(x/β) / count)`."""
    peak, mass = peak_and_mass(xs, weights, temperature)
    return peak + temperature * jnp.log(mass if count is None else mass / count)


def quick_soft_maximum(xs: Pieces, temperature: Array, count: Array | None, precise: bool) -> Array:
    """`soft_maximum` without weights, for values alone: its second derivative is wrong at ties.

    The peak's own term is known to be 1, which saves an exponential, and with `precise` keeps the
    terms that are below the rounding of 1.
    """
    if len(xs[0]) > 1:
        peak = largest(xs)
        rest = total([_ratio(xs[0], peak, temperature) * (xs[0] < peak)])
        rest += (xs[0] == peak).sum(0, dtype=peak.dtype) - 1
    else:
        peak, lower = xs[0], xs[:0]
        for x in xs[1:]:
            peak, lower = jnp.maximum(peak, x), [*lower, jnp.minimum(peak, x)]
        rest = sum((_ratio(x, peak, temperature) for x in lower), jnp.zeros_like(peak))
    if precise and count is None:
        result = peak + temperature * jnp.log1p(rest)
    else:
        result = peak + temperature * jnp.log(1 + rest if count is None else (1 + rest) / count)
    return result if len(xs[0]) > 1 else result[0]


def _terms(xs: Pieces, weights: Pieces | None, temperature: Array, peak: Array) -> Pieces:
    terms = [_ratio(x, peak, temperature, ties=True) for x in xs]
    return terms if weights is None else each(jnp.multiply, terms, weights)


def normaliser(
    xs: Pieces, weights: Pieces | None, temperature: Array, tie: Array | None = None
) -> tuple[Array, Array]:
    """The peak and mass for `boltzmann`. All within `tie` of the largest count as it."""
    # The peak keeps its derivative, which takes a large common part out of the others' exactly.
    peak = largest(xs)
    if tie is not None:
        peak -= lax.stop_gradient(tie)
    mass = total(_terms(xs, weights, temperature, peak))
    return peak, jnp.where(mass == 0, 1, mass)


def boltzmann(
    xs: Pieces,
    weights: Pieces | None,
    temperature: Array,
    normalised_by: tuple[Array, Array] | None = None,
) -> tuple[Pieces, Pieces]:
    """Probabilities in proportion to `w exp(x/β)`, and their logs. All −inf gives all zeros."""
    peak, mass = normalised_by or normaliser(xs, weights, temperature)
    logs = [log_ratio(x, peak, temperature) for x in xs]
    if weights is not None:
        logs = each(lambda log, weight: log + jnp.log(weight), logs, weights)
    terms = _terms(xs, weights, temperature, peak)
    return [term / mass for term in terms], [log - jnp.log(mass) for log in logs]


def certainty_equivalent(xs: Pieces, probabilities: Pieces, risk: Array) -> Array:
    """`(1/λ) log E exp(λx)`, smooth through λ = 0, where it is the mean."""
    pairs = list(zip(xs, probabilities, strict=True))
    mean = total([weigh(p, x) for x, p in pairs])
    centre = finite_part(mean)
    deviations = [jnp.where((p > 0) & (mean > -jnp.inf), x - centre, 0) for x, p in pairs]
    mild = (mean > -jnp.inf) & (largest([jnp.abs(risk * d) for d in deviations]) < 0.5)

    # Near 0 the closed form is 0/0, so the factors of λ are cancelled by hand.
    small = [jnp.where(mild, d, 0) for d in deviations]
    spread = total(
        [p * d**2 * _exp_remainder(risk * d) for d, p in zip(small, probabilities, strict=True)]
    )
    near = mean + risk * spread * _log1p_over(risk**2 * spread)

    sign, size = jnp.where(risk < 0, -1, 1), jnp.where(risk == 0, 1, jnp.abs(risk))
    signed = [jnp.where((p > 0) & (x > -jnp.inf), sign * x, -jnp.inf) for x, p in pairs]
    far = soft_maximum(signed, [jnp.where(p > 0, p, 1) for p in probabilities], 1 / size)
    ruined = (far == -jnp.inf) | ((risk <= 0) & (mean == -jnp.inf))
    return jnp.where(mild, near, jnp.where(ruined, -jnp.inf, sign * finite_part(far)))


def _series(coefficients: list[float], u: Array) -> Array:
    # Half of the terms already reach the precision of float32.
    kept = coefficients if u.dtype == jnp.float64 else coefficients[: len(coefficients) // 2]
    result = jnp.zeros_like(u)
    for coefficient in reversed(kept):
        result = result * u + coefficient
    return result


def _exp_remainder(u: Array) -> Array:
    """`(exp(u) − 1 − u) / u²` for |u| ≤ 1/2."""
    return _series([1 / math.factorial(n + 2) for n in range(16)], u)


def _log1p_over(u: Array) -> Array:
    """`log(1 + u) / u` for 0 ≤ u ≤ 0.15."""
    return _series([(-1) ** n / (n + 1) for n in range(20)], u)
