"""Sums along a chain, which is to say solving `(I − P) x = b`, in every lane at once."""

import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..numerics import linear
from .chain import Chain


class System(NamedTuple):
    """`I − P`, in unknowns that keep the common level of `x` apart: `x = z + level(z)`.

    Under a discount alone the constant vector is the slowest mode, 10,000 times the rest at 0.9999.
    Taking it out makes iteration quick, and keeps the digits of the differences that move a policy.
    """

    chain: Chain
    share: Array
    """`[S, L]`: weights that average over the states from which the chain goes on."""
    drain: Array
    """`(I − P) u`, where u is 1 on those states."""
    gain: Array
    inverse: Array | None
    """`(I − P)⁻¹`, if the model is small."""

    @classmethod
    def of(cls, chain: Chain) -> Self:
        """Prepares a chain's system."""
        active = chain.leak < 1
        share = active / jnp.maximum(active.sum(0), 1).astype(chain.leak.dtype)
        drain = active * chain.leak + chain.pull((~active).astype(share.dtype))
        least = jnp.where(active, drain, 1).min(0)
        even = active.any(0) & (least > 0) & (drain.max(0) <= 2 * least)
        gain = lax.stop_gradient(1 / jnp.where(even, (share * drain).sum(0), 1) - 1)
        inverse = None
        if len(share) <= linear.DIRECT_STATES:
            frozen = lax.stop_gradient(chain)
            inverse = linear.fundamental_matrix(frozen.matrix(), frozen.leak)
        return cls(chain, share, drain, gain, inverse)

    def level(self, z: Array) -> Array:
        """`[L]`."""
        return self.gain * (self.share * z).sum(0)

    def whole(self, z: Array) -> Array:
        """`x`."""
        return z + (self.share > 0) * self.level(z)

    def apply(self, z: Array, transposed: bool = False, precise: bool = False) -> Array:
        """`(I − P) whole(z)`, or the transposed map."""
        if transposed:
            return z - self.chain.push(z) + self.gain * self.share * (self.drain * z).sum(0)
        return (
            self.chain.drop(z) if precise else z - self.chain.pull(z)
        ) + self.drain * self.level(z)

    def approximate(
        self, b: Array, tolerance: Array | float, budget: Array | int, transposed: bool = False
    ) -> tuple[Array, Array]:
        """A `z` for which `apply(z)` is near `b`, and the size that its rounding scales with."""
        if self.inverse is None:
            apply = functools.partial(self.apply, transposed=transposed)
            z = linear.iterate(apply, b, tolerance=tolerance, budget=budget, transposed=transposed)
            return z, linear.norm(z, transposed)
        undo, active = self.gain / (1 + self.gain), self.share > 0
        if transposed:
            terms = self.inverse.swapaxes(0, 1) * (b - undo * self.share * (active * b).sum(0))
            z = terms.sum(1)
        else:
            terms = self.inverse * b
            z = terms.sum(1) - undo * active * (self.share * terms.sum(1)).sum(0)
        return z, linear.norm(jnp.abs(terms).sum(1), transposed)

    def approximate_greedy(self, b: Array, tolerance: Array, budget: Array) -> tuple[Array, Array]:
        """`approximate` for one lane, following only the likeliest action in each state."""
        dynamics, flow = self.chain.transitions, jnp.concatenate(self.chain.flow)
        step = dynamics.storage.follow(flow[..., 0].argmax(0), dynamics.onward)
        onward = flow.sum(0)

        def apply(z: Array) -> Array:
            return z - onward * step(z) + self.drain * self.level(z)

        z = linear.iterate(apply, b, tolerance=tolerance, budget=budget)
        return z, linear.norm(z)

    def solve(self, b: Array, budget: int, transposed: bool = False) -> Array:
        """`z`, differentiable to any order. A lane whose residual fails its check is NaN."""
        frozen = lax.stop_gradient(self)
        return lax.custom_linear_solve(
            lambda z: self.apply(z, transposed, precise=True),
            b,
            solve=lambda _, b: _checked(frozen, b, budget, transposed),
            transpose_solve=lambda _, b: _checked(frozen, b, budget, not transposed),
        )


@jax.jit(static_argnums=(2, 3))
def _checked(system: System, b: Array, budget: int, transposed: bool) -> Array:
    eps, given = float(jnp.finfo(b.dtype).eps), linear.norm(b, transposed)
    goal = max(eps**0.8 / 4, 4 * eps) * given

    def refine(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        z, left, size = state
        # The transposed residual has no form without cancellation, so its rounding is left alone.
        wanted = linear.norm(left, transposed) > goal + transposed * 4 * eps * linear.norm(z, True)
        tolerance = jnp.minimum(goal / linear.norm(left, transposed), 0.1)
        step, size = system.approximate(jnp.where(wanted, left, 0), tolerance, budget, transposed)
        z += step
        return z, b - system.apply(z, transposed, precise=True), size + linear.norm(z, transposed)

    passes = 2 if system.inverse is None else 4
    z, left, size = lax.fori_loop(0, passes, refine, (jnp.zeros_like(b), b, given))
    # Rounding in z hides a residual, so only elimination is trusted with a huge one.
    resolved = eps * size <= (4e-3 if system.inverse is None else eps**-0.5) * given
    ok = resolved & (linear.norm(left, transposed) <= 4 * goal + 32 * eps * size)
    return jnp.where(ok, z, jnp.nan)


def expected_sum(chain: Chain, b: Array, budget: int) -> Array:
    """`Σ Pᵗ b`: from each state, the expected discounted sum of `b`."""
    system = System.of(chain)
    return system.whole(system.solve(b, budget))


def expected_visits(chain: Chain, start: Array, budget: int) -> Array:
    """`Σ (Pᵀ)ᵗ start`."""
    system = System.of(chain)
    return system.solve(
        jax.linear_transpose(system.whole, start)(start)[0], budget, transposed=True
    )
