"""The certainty equivalent under exponential utility, for any attitude to risk."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from .pieces import where
from .softmax import finite_part, soft_maximum, weigh

# The series of (exp(u) − 1 − u) / u² for |u| ≤ 1/2, and of log(1 + u) / u for 0 ≤ u ≤ 0.15.
_EXP_REMAINDER = [1 / math.factorial(n + 2) for n in range(16)]
_LOG1P_OVER = [(-1) ** n / (n + 1) for n in range(20)]


def certainty_equivalent(x: Any, probability: Any, risk: Array) -> Any:
    """`(1/λ) log E exp(λx)` over the first axis. Smooth through λ = 0, where it is the mean."""
    mean = weigh(probability, x).sum(0)
    deviation = where((probability > 0) & (mean > -jnp.inf), x - finite_part(mean), 0)
    mild = (mean > -jnp.inf) & (abs(risk * deviation).max(0) < 0.5)

    # Near 0 the closed form is 0/0, so the factors of λ are cancelled by hand.
    small = where(mild, deviation, 0)
    spread = (probability * (small * small) * _series(_EXP_REMAINDER, risk * small)).sum(0)
    near = mean + risk * spread * _series(_LOG1P_OVER, risk**2 * spread)

    sign, size = jnp.where(risk < 0, -1, 1), jnp.where(risk == 0, 1, jnp.abs(risk))
    far = soft_maximum(where(x > -jnp.inf, sign * x, -jnp.inf), 1 / size, probability)
    dead_end = (far == -jnp.inf) | ((risk <= 0) & (mean == -jnp.inf))
    return where(mild, near, where(dead_end, -jnp.inf, sign * finite_part(far)))


def _series(coefficients: list[float], u: Any) -> Any:
    # Half of the terms already reach the precision of float32.
    kept = coefficients if u.dtype == jnp.float64 else coefficients[: len(coefficients) // 2]
    result = kept[-1]
    for coefficient in reversed(kept[:-1]):
        result = result * u + coefficient
    return result
