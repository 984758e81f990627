"""Expectations over the outcomes of each action, and their transposes."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..numerics.certainty import certainty_equivalent
from ..numerics.control_flow import if_any, shortcut_unless
from ..numerics.pieces import Pieces, exp, where
from ..numerics.records import record
from ..numerics.softmax import finite_part, log_of, log_ratio, scale, soft_maximum, weigh
from .checks import ROW_TOLERANCE
from .storage import Actions, Lanes, Outcomes, States, Storage


@record
class Dynamics:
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

    @staticmethod
    def of(
        storage: Storage, probability: Array, terminated: Array | None, eps: float
    ) -> "Dynamics":
        """From arrays `[L, ...]` in the order of the model's constructor, accurate to `eps`."""
        # A zero probability is structural, and this makes its gradient 0.
        arranged = storage.per_outcome(probability)
        arranged = where(arranged > 0, arranged, 0)

        # Over 10,000 steps, a row that rounding left at 1 + 1e-7 would add 0.1% to a value.
        surplus = storage.by_action(arranged.sum() - 1, -1)
        rounding = abs(surplus) <= min(eps * (8 + storage.widest), ROW_TOLERANCE)
        excess = surplus - lax.stop_gradient(where(rounding, surplus, 0))
        ends = None if terminated is None else storage.per_outcome(terminated)
        listed = _with_probability(storage, arranged, ends, excess)
        if storage.gathers:
            return listed
        # Lanes never differ in these: `over_lanes` maps over dense models outside its lanes.
        matrices = (
            jnp.where(probability > 0, probability, 0)[0]
            .swapaxes(0, 1)
            .reshape(-1, storage.n_states)
        )
        return Matrices(
            **vars(listed), matrices=matrices, support=(matrices > 0).astype(jnp.bfloat16)
        )

    def reweighted(self, probability: Outcomes, excess: Actions) -> "Dynamics":
        """The same outcomes with other probabilities."""
        return _with_probability(self.storage, probability, self.terminated, excess)

    def endings(self) -> Self:
        """The dynamics in which only the terminated outcomes count as onward."""
        return dataclasses.replace(self, onward=self.probability - self.onward)

    def at_next_state(self, x: States) -> Outcomes:
        """`x(s')`, or 0 after an outcome that ends the episode."""
        ahead = self.storage.at_next_state(x)
        return ahead if self.terminated is None else where(self.terminated, 0, ahead)

    # Three ways to reduce the outcomes of an action.

    def mean(self, x: Outcomes) -> Actions:
        """`E x`, which may be −inf."""
        return self.storage.add_up(weigh(self.probability, x))

    def soft_mean(self, x: Outcomes, temperature: Lanes) -> Actions:
        """`β log E exp(x/β)`."""
        return self.storage.by_action(soft_maximum(x, temperature, self.probability), -jnp.inf)

    def certainty_equivalent(self, x: Outcomes, risk: Lanes) -> Actions:
        """`(1/λ) log E exp(λx)`. Like the mean, it grows with probabilities that sum past 1."""
        mass = self.probability.sum()
        sure = certainty_equivalent(x, self.probability / where(mass > 0, mass, 1), risk)
        return scale(1 + self.excess, self.storage.by_action(sure, 0))

    # The mean of a function of the next state, and its transpose.

    def expect(self, x: States) -> Actions:
        """`E x(s')` over the outcomes that go on. `x` may hold −inf."""
        return self.pull(x)

    def pull(self, x: States) -> Actions:
        """`expect` for a finite `x`. It is linear."""
        lanes = max(x.shape[-1], jax.tree.leaves(self.onward)[0].shape[-1])
        return self.storage.average(self.onward, jnp.broadcast_to(x, (len(x), lanes)))

    def push(self, mass: Actions) -> States:
        """The transpose of `pull`: where the mass on each action goes on to."""
        return jax.linear_transpose(self.pull, mass.sum())(mass)[0]

    def reaches(self, flags: States) -> Actions:
        """Whether each action can go on to a flagged state."""
        return self.pull(flags.astype(self.excess.dtype)) > 0

    def log_push(self, log_mass: Actions) -> States:
        """`log push(exp(log_mass))`, with a peak for each state that is arrived in."""
        storage = self.storage
        arriving = storage.at_action(log_mass) + log_of(self.onward)
        listed = lax.stop_gradient(storage.flatten(arriving))
        # Unlike a scattered sum, a scattered maximum is the same in any order, so runs repeat.
        peak = finite_part(jax.ops.segment_max(listed, storage.slots()[1], storage.n_states))
        shares = exp(arriving - storage.at_next_state(peak))
        return peak + log_of(storage.into_states(shares))

    def under(self, policy: Actions) -> tuple["Dynamics", Actions]:
        """Dynamics and a policy that make the same chain, with no more outcomes than these have.

        If all actions lead to the same states, they are mixed into one.
        """
        if self.storage.gathers:
            return self, policy
        shares, storage = policy.joined(), dataclasses.replace(self.storage, n_actions=1)
        mix, one = (
            Pieces([Pieces([self._mixed(shares)[:, None]])]),
            Pieces([jnp.ones_like(shares[:1])]),
        )
        return _with_probability(storage, mix, None, 0 * one), one

    def _mixed(self, shares: Array) -> Array:
        return (self.storage.blocks(self.onward)[0] * shares).sum(1)


def _with_probability(
    storage: Storage, probability: Outcomes, terminated: Outcomes | None, excess: Actions
) -> Dynamics:
    onward, shortfall = probability, -excess
    if terminated is not None:
        onward = where(terminated, 0, probability)
        shortfall += storage.add_up(probability - onward)
    return Dynamics(storage, probability, onward, terminated, excess, shortfall)


@record
class Matrices(Dynamics):
    """Dense dynamics that all lanes share, so that an expectation is one product of matrices."""

    matrices: Array
    """`[A·S, S]`. With three axes, XLA would transpose it again at every step."""
    support: Array
    """1 where those are positive, in a type that an accelerator multiplies many times faster."""

    def pull(self, x: States) -> Actions:
        return self.storage.split_actions(_product(self.matrices, x))

    def expect(self, x: States) -> Actions:
        def with_dead_ends(x: States) -> Array:
            dead = _product(self.support, (x == -jnp.inf).astype(self.support.dtype)) > 0
            return jnp.where(dead, -jnp.inf, plain(finite_part(x)))

        def plain(x: States) -> Array:
            return _product(self.matrices, x)

        # A sum is the quickest way to look for −inf.
        return self.storage.split_actions(
            shortcut_unless(~jnp.isfinite(x.sum()), with_dead_ends, plain, x)
        )

    def soft_mean(self, x: Outcomes, temperature: Lanes) -> Actions:
        ahead = jax.tree.leaves(x)[0]
        if ahead.shape[1:3] != (1, 1) or len(ahead) == 1:
            return super().soft_mean(x, temperature)
        # For a function of the next state alone, one peak serves every row, unless one underflows.
        peak = lax.stop_gradient(jnp.maximum(ahead.max((0, 1, 2)), jnp.finfo(ahead.dtype).min))
        mass = _product(self.matrices, jnp.exp(log_ratio(ahead[:, 0, 0], peak, temperature)))
        lost = (mass < jnp.finfo(peak.dtype).tiny ** 0.25) & (self.excess.joined() > -1)
        mean = if_any(
            lost | (temperature == 0),
            lambda _: Dynamics.soft_mean(self, x, temperature).joined(),
            lambda quick: quick,
            peak + scale(temperature, log_of(mass)),
        )
        return self.storage.split_actions(mean)

    def log_push(self, log_mass: Actions) -> States:
        terms = (
            log_mass.joined().reshape(len(self.matrices), 1, -1) + log_of(self.matrices)[..., None]
        )
        return soft_maximum(terms, jnp.ones((), terms.dtype))

    def _mixed(self, shares: Array) -> Array:
        matrices = self.matrices.reshape(*shares.shape[:2], -1)
        return jnp.einsum("ast,asl->tsl", matrices, shares, precision=lax.Precision.HIGHEST)


def _product(matrices: Array, x: Array) -> Array:
    return jnp.matmul(matrices, x, precision=lax.Precision.HIGHEST).reshape(-1, *x.shape)
