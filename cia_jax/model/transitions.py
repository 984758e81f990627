"""The operations that planning asks of a model's dynamics."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..numerics.pieces import each, largest, total
from ..numerics.primitives import anywhere
from ..numerics.records import record
from ..numerics.softmax import finite_part, log_ratio, weigh
from .checks import ROW_TOLERANCE
from .storage import Actions, Outcomes, Storage


@record
class Transitions:
    """The outcomes of every action, in every lane."""

    storage: Storage
    probability: Outcomes
    onward: Outcomes
    """The probability of an outcome after which the episode goes on, and 0 for the others."""
    terminated: Outcomes | None
    excess: Actions
    """`Σ probability − 1`. Only traced probabilities, which are used as given, have any."""
    shortfall: Actions
    """`1 − Σ onward`, without cancellation."""
    dense: Array | None
    """`[A, S, S]`, for matrix products. Lanes never differ in it: `over_lanes` sees to that."""

    @classmethod
    def of(cls, storage: Storage, probability: Array, terminated: Array | None, eps: float) -> Self:
        """From arrays `[L, ...]` in the order of the model's constructor, accurate to `eps`."""
        # A zero probability is structural, and this makes its gradient 0.
        probability = jnp.where(probability > 0, probability, 0)
        arranged = storage.arrange(probability)

        def excess(group: list[Array]) -> Array:
            # Over 10,000 steps, a row that rounding left at 1 + 1e-7 would add 0.1% to a value.
            surplus, width = total(group) - 1, sum(map(len, group))
            rounding = jnp.abs(surplus) <= min(eps * (8 + width), ROW_TOLERANCE)
            return surplus - lax.stop_gradient(jnp.where(rounding, surplus, 0))

        return cls._with(
            storage,
            arranged,
            None if terminated is None else storage.arrange(terminated),
            storage.by_action([excess(group) for group in arranged], -1),
            probability[0].swapaxes(0, 1) if storage.layout is None else None,
        )

    @classmethod
    def _with(
        cls,
        storage: Storage,
        probability: Outcomes,
        terminated: Outcomes | None,
        excess: Actions,
        dense: Array | None = None,
    ) -> Self:
        onward, shortfall = probability, each(jnp.negative, excess)
        if terminated is not None:
            onward = jax.tree.map(lambda p, ends: jnp.where(ends, 0, p), probability, terminated)
            ended = storage.add_up(jax.tree.map(jnp.subtract, probability, onward))
            shortfall = each(jnp.add, shortfall, ended)
        return cls(storage, probability, onward, terminated, excess, shortfall, dense)

    def reweighted(self, probability: Outcomes, excess: Actions) -> Self:
        """The same outcomes with other probabilities."""
        return self._with(self.storage, probability, self.terminated, excess)

    def endings(self) -> Self:
        """The dynamics in which only the terminated outcomes count as onward."""
        ended = jax.tree.map(jnp.subtract, self.probability, self.onward)
        return dataclasses.replace(self, onward=ended)

    def mixed(self, shares: Array) -> Self:
        """Dense dynamics with one action, which takes the others in shares `[A, S, L]`."""
        if self.dense is None:
            mix = (self.storage.join(self.onward)[0] * shares).sum(1)
        else:
            mix = jnp.einsum("ast,asl->tsl", self.dense, shares, precision=lax.Precision.HIGHEST)
        storage, none = dataclasses.replace(self.storage, n_actions=1), [jnp.zeros_like(shares[:1])]
        return self._with(storage, [[mix[:, None]]], None, none)

    def mean(self, x: Outcomes) -> Actions:
        """`E x` for one number an outcome, which may be −inf."""
        return self.storage.add_up(jax.tree.map(weigh, self.probability, x))

    def pull(self, x: Array) -> Actions:
        """`E x(s')` over the outcomes that go on. It is linear, and `x` must be finite."""
        if self.dense is None:
            return self.storage.average(self.onward, x)
        return self.storage.split_actions(self._product(x))

    def push(self, mass: Actions) -> Array:
        """The transpose of `pull`: where the mass on each action goes on to."""
        return jax.linear_transpose(self.pull, mass[0][0])(mass)[0]

    def reaches(self, flags: Array) -> Actions:
        """Whether each action can go on to a flagged state."""
        return [risk > 0 for risk in self.pull(flags.astype(self.excess[0].dtype))]

    def expect(self, x: Array) -> Actions:
        """`pull` for an `x` that may hold −inf."""
        if self.storage.layout is not None:
            return self.pull(x)

        def means(x: Array) -> Array:
            return jnp.concatenate(self.pull(x)) if self.dense is None else self._product(x)

        def marked(x: Array) -> Array:
            doomed = jnp.concatenate(self.reaches(x == -jnp.inf))
            return jnp.where(doomed, -jnp.inf, means(finite_part(x)))

        # A sum is the quickest way to look for −inf.
        suspect = anywhere(~jnp.isfinite(x.sum()))
        return self.storage.split_actions(lax.cond(suspect, marked, means, x))

    def _product(self, x: Array) -> Array:
        assert self.dense is not None
        return jnp.matmul(self.dense, x, precision=lax.Precision.HIGHEST)

    def expect_exponential(self, x: Array, temperature: Array) -> tuple[Array, Actions, Array]:
        """Writes `E exp(x(s')/β)` as `mass · exp(peak/β)` with one matrix product.

        One peak serves every row, so a row can underflow. The last result says whether any did.
        """
        peak = lax.stop_gradient(finite_part(x.max(0)))
        masses = self.pull(jnp.exp(log_ratio(x, peak, temperature)))
        smallest = jnp.finfo(x.dtype).tiny ** 0.25
        lost = each(lambda mass, excess: (mass < smallest) & (excess > -1), masses, self.excess)
        return peak, masses, anywhere(largest(lost) | (temperature == 0))
