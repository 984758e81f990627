"""Soft maxima that are right at temperature 0 and at −inf, in value and in derivative.

Wherever −inf could meet a product it is masked twice, before and after: one `where` hides the
value but would still leave 0 · inf in the gradient.
"""

import math

import jax.numpy as jnp
from jax import Array, lax

from .pieces import Pieces, largest, total


def finite_part(x: Array) -> Array:
    """`x` with 0 in place of −inf."""
    return jnp.where(x == -jnp.inf, 0, x)


def scale(factor: Array | None, x: Array) -> Array:
    """`factor · x`, leaving −inf as it is even when the factor is 0. None stands for 1."""
    return x if factor is None else jnp.where(x == -jnp.inf, x, factor * finite_part(x))


def weigh(weight: Array, x: Array) -> Array:
    """`weight · x` as a term of an expectation: what has weight 0 does not count, even −inf."""
    return jnp.where(weight == 0, 0, scale(weight, x))


def log_ratio(x: Array, peak: Array, temperature: Array, tie: Array | float = 0.0) -> Array:
    """`(x − peak) / temperature` for `x ≤ peak`. At temperature 0 it is 0 for ties, else −inf."""
    possible, warm = x > -jnp.inf, temperature > 0
    gap = jnp.where(possible, x - peak, 0)
    coldness = jnp.where(warm, 1 / jnp.where(warm, temperature, 1), 0)
    return jnp.where(possible & (warm | (gap >= -tie)), gap * coldness, -jnp.inf)


def peak_and_mass(
    xs: Pieces, weights: Pieces | None, temperature: Array, precise: bool = False
) -> tuple[Array, Array | float, Array]:
    """Writes `Σ w exp(x/β)` as `(top + rest) exp(peak/β)`, with the peak's own weight in `top`.

    Weights are positive, and None stands for 1. Merging the terms one by one never exponentiates
    the peak, which saves a quarter of the work with four actions.
    """
    if len(xs[0]) > 1:
        peak = largest(xs)
        terms = jnp.exp(log_ratio(xs[0], peak, temperature))
        terms, rest = terms if weights is None else weights[0] * terms, jnp.zeros_like(peak)
        if precise:
            rest = jnp.where(xs[0] < peak, terms, 0).sum(0)
            terms = jnp.where(xs[0] < peak, 0, terms)
        return peak, jnp.where(peak == -jnp.inf, 1, terms.sum(0)), rest
    peak, rest = xs[0][0], jnp.zeros_like(xs[0][0])
    top: Array | float = 1.0 if weights is None else weights[0][0]
    for i in range(1, len(xs)):
        x, weight = xs[i][0], 1.0 if weights is None else weights[i][0]
        higher = x > peak
        lower, peak = jnp.where(higher, peak, x), jnp.where(higher, x, peak)
        ratio = jnp.exp(log_ratio(lower, peak, temperature))
        rest = jnp.where(higher, (top + rest) * ratio, rest + weight * ratio)
        if weights is not None:
            top = jnp.where(higher, weight, top)
    return peak, top, rest


def soft_maximum(
    xs: Pieces,
    weights: Pieces | None,
    temperature: Array,
    count: Array | None = None,
    *,
    precise: bool = False,
) -> Array:
    """`β log (Σ w exp(x/β) / count)`. `precise` keeps terms below the rounding of 1, slowly."""
    precise = precise and count is None and weights is None
    peak, top, rest = peak_and_mass(xs, weights, temperature, precise)
    if precise:
        return peak + temperature * jnp.log1p((top - 1) + rest)
    return peak + temperature * jnp.log(top + rest if count is None else (top + rest) / count)


def boltzmann(
    xs: Pieces, weights: Pieces | None, temperature: Array, tie: Array | float = 0.0
) -> tuple[Pieces, Pieces]:
    """Probabilities in proportion to `w exp(x/β)`, and their logs. All −inf gives all zeros."""
    peak = lax.stop_gradient(largest(xs))
    logs = [log_ratio(x, peak, temperature, tie) for x in xs]
    terms = [jnp.exp(log) for log in logs]
    if weights is not None:
        logs = [log + jnp.log(weight) for log, weight in zip(logs, weights, strict=True)]
        terms = [term * weight for term, weight in zip(terms, weights, strict=True)]
    mass = jnp.where(peak == -jnp.inf, 1, total(terms))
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
