"""`exp` and `log` for the arguments that a soft maximum has, as short polynomials on a CPU.

XLA's own must serve any argument, and their long chains of dependent steps take three quarters of a
backup in float32. These are right to a rounding or two, of the argument or of the result.
"""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.polynomial import Chebyshev, Polynomial

from . import unstable
from .pieces import elementwise

_MANTISSA_BITS, _BIAS = 23, 127


def _fitted(function: Callable, degree: int, low: float, high: float) -> list[np.float32]:
    """The coefficients of a polynomial close to `function(x) / x`, from the constant up."""
    fit = Chebyshev.interpolate(lambda x: function(x) / x, degree, [low, high])
    return list(fit.convert(kind=Polynomial).coef.astype(np.float32))


_EXP2M1 = _fitted(lambda x: np.expm1(x * np.log(2)), 5, -0.5, 0.5)
_LOG1P = _fitted(lambda x: np.log1p(x) / x - 1, 7, 0.5**0.5 - 1, 2**0.5 - 1)


def _polynomial(coefficients: list, x: Array) -> Array:
    """By Estrin's scheme, whose steps mostly do not wait for each other."""
    while len(coefficients) > 1:
        pairs = zip(coefficients[::2], coefficients[1::2], strict=False)
        odd_one = coefficients[len(coefficients) // 2 * 2 :]
        coefficients, x = [low + high * x for low, high in pairs] + odd_one, x * x
    return coefficients[0]


def _exp(x: Array) -> Array:
    x = jnp.maximum(x * math.log2(math.e), -_BIAS)
    whole = jnp.round(x)
    # Adding this large number leaves the biased exponent in the last bits.
    bits = lax.bitcast_convert_type(whole + (1.5 * 2**_MANTISSA_BITS + _BIAS), jnp.int32)
    power = lax.bitcast_convert_type(bits << _MANTISSA_BITS, jnp.float32)
    return _polynomial([np.float32(1), *_EXP2M1], x - whole) * power


def _log(x: Array) -> Array:
    bits = lax.bitcast_convert_type(x, jnp.int32)
    exponent = (bits - np.float32(0.5**0.5).view(np.int32)) >> _MANTISSA_BITS
    rest = lax.bitcast_convert_type(bits - (exponent << _MANTISSA_BITS), jnp.float32) - 1
    whole = jnp.where(x > 0, exponent.astype(x.dtype) * np.float32(np.log(2)), jnp.nan)
    return whole + (rest + rest * rest * _polynomial(_LOG1P, rest))


def _with_polynomial(name: str, exact: Callable, polynomial: Callable, slope: Callable) -> Callable:
    """`slope(x, result)` is the derivative."""

    def jvp(xs: tuple, tangents: tuple) -> tuple[list, list]:
        (result,) = primitive(*xs)
        return [result], [tangents[0] * slope(xs[0], result)]

    primitive = unstable.primitive(
        name,
        lambda x: [exact(x)],
        lambda x: [x.update(weak_type=False)],
        lambda xs, axes: primitive(jnp.moveaxis(xs[0], axes[0], 0)),
        jvp,
        on={"cpu": lambda x: [polynomial(x)]},
    )
    return elementwise(
        lambda x: primitive(x)[0] if x.dtype == jnp.float32 and x.size >= 2**12 else exact(x)
    )


exp = _with_polynomial("exp_of_negative", jnp.exp, _exp, lambda _, result: result)
"""The exponential of an `x ≤ 0`."""
log = _with_polynomial("log_of_positive", jnp.log, _log, lambda x, _: 1 / x)
"""The log of a positive, finite `x`."""
