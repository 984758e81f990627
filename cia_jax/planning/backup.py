"""One step of message passing. It serves both horizons and every storage.

    Q(s, a) = r(s, a) + reduce over outcomes of (payoff + γ V(s'))
    V(s)    = β log Σ_a w(a|s) exp(Q(s, a) / β)

The backups differ only in the reduction: a mean, a soft maximum, or a certainty equivalent.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..model.storage import Actions, Outcomes
from ..model.transitions import Transitions
from ..numerics.compensated import rounded
from ..numerics.pieces import each, largest, total
from ..numerics.primitives import anywhere
from ..numerics.records import record, static
from ..numerics.softmax import (
    boltzmann,
    certainty_equivalent,
    finite_part,
    normaliser,
    peak_and_mass,
    quick_soft_maximum,
    scale,
    soft_maximum,
)
from .problem import Problem


class Choice(NamedTuple):
    """The action values at one step, and the policy that follows from them."""

    q: Actions
    policy: Actions
    log_policy: Actions

    @property
    def entropy(self) -> Array:
        """`−Σ π log π`."""
        return total(each(lambda p, log: -p * finite_part(log), self.policy, self.log_policy))


@record
class Backup:
    """The terms of the equations above. Values are `[S, L]`, and settings are `[L]` or `[1]`."""

    transitions: Transitions
    reward: Actions
    """−inf for a forbidden action. Under a mean, the payoffs are already averaged into it."""
    payoff: Outcomes | None
    """An outcome's own reward, plus the discounted terminal value if it ends the episode."""
    allowed: Actions
    weight: Actions | None
    count: Array | None
    """Under the uniform prior, the number of allowed actions, which divides the weights."""
    terminal: Array
    terminal_value: Array
    temperature: Array
    discount: Array | None
    leak: Array
    risk: Array | None
    exact: bool = static()
    tie: Array | None = None
    """`[S, L]`: values that are this close to the best count as the best."""

    @classmethod
    def of(cls, problem: Problem) -> Self:
        """From a problem with one axis of lanes."""
        given, storage = problem.arrays, problem.storage
        transitions = Transitions.of(storage, given.probability, given.terminated, problem.eps)
        zero = jnp.zeros((1, storage.n_states), given.temperature.dtype)
        terminal_value = (zero if given.terminal_value is None else given.terminal_value).T

        possible = jax.tree.map(lambda p: p > 0, transitions.probability)
        payoff = None
        if given.outcome_reward is not None:
            payoff = storage.arrange(given.outcome_reward)
            possible = jax.tree.map(lambda ok, r: ok & (r > -jnp.inf), possible, payoff)
        if transitions.terminated is not None and given.terminal_value is not None:
            last = storage.at_next_state(scale(given.discount, terminal_value))
            last = jax.tree.map(lambda end, v: jnp.where(end, v, 0), transitions.terminated, last)
            payoff = _add(payoff, last)

        reward = storage.per_action(given.reward)
        allowed = storage.by_action([largest(group) for group in possible], False)
        allowed = each(lambda ok, r: ok & (r > -jnp.inf), allowed, reward)
        weight = None
        if given.action_prior is not None:
            weight = storage.per_action(given.action_prior)
            allowed = each(lambda ok, w: ok & (w > 0), allowed, weight)
            weight = [jnp.where(w > 0, w, 1) for w in weight]
        reward = each(lambda ok, r: jnp.where(ok, r, -jnp.inf), allowed, reward)
        exact = problem.method.backup == "exact"
        if payoff is not None and not exact and given.risk is None:
            reward, payoff = each(jnp.add, reward, transitions.mean(payoff)), None
        return cls(
            transitions=transitions,
            reward=reward,
            payoff=payoff,
            allowed=allowed,
            weight=weight,
            count=_count(allowed, zero) if problem.method.prior == "uniform" else None,
            terminal=given.terminal.T,
            terminal_value=terminal_value,
            temperature=given.temperature,
            discount=given.discount,
            leak=zero[:, 0] if given.leak is None else given.leak,
            risk=given.risk,
            exact=exact,
        )

    @property
    def averages(self) -> bool:
        """Whether outcomes are reduced by their mean."""
        return not self.exact and self.risk is None

    @property
    def zeros(self) -> Array:
        """A value of 0 for every state and lane."""
        # Not a literal, on which XLA would spend seconds of compilation folding reductions.
        zero = 0 * lax.stop_gradient(self.temperature)
        return jnp.broadcast_to(zero, (len(self.terminal), len(zero)))

    def discounted(self, x: Array) -> Array:
        """`γ x` for a finite `x`."""
        return x if self.discount is None else self.discount * x

    # The same equations for other rewards.

    def plus(self, step_reward: Array | None) -> Self:
        """With a step's own reward `[L, S, A]` added."""
        if step_reward is None:
            return self
        extra = self.transitions.storage.per_action(step_reward)
        allowed = each(lambda ok, r: ok & (r > -jnp.inf), self.allowed, extra)
        count = None if self.count is None else _count(allowed, self.count)
        reward = each(jnp.add, self.reward, extra)
        return dataclasses.replace(self, reward=reward, allowed=allowed, count=count)

    def at_step(self, step: Array | int) -> Self:
        """The exact backup discounts the evidence at a step, and not the value after it."""
        if not self.exact or self.discount is None:
            return self
        factor = jnp.where(step == 0, 1, lax.pow(self.discount, jnp.maximum(step, 1)))
        earned = self.reward, self.payoff, self.terminal_value
        reward, payoff, terminal_value = jax.tree.map(lambda x: scale(factor, x), earned)
        return dataclasses.replace(
            self, reward=reward, payoff=payoff, terminal_value=terminal_value, discount=None
        )

    def centred(self, ahead: Array, here: Array | None = None) -> Self:
        """The backup from `V' − ahead` to `V − here`, which is reward shaping by those offsets.

        Large parts cancel once, here, and the small differences that decide a policy keep their
        digits. Offsets are `[1, L]` or `[S, L]`. Without `here`, it is `ahead` on both sides.
        """
        dynamics, storage = self.transitions, self.transitions.storage
        rise, per_state, everywhere = self.rise(ahead), len(ahead) > 1, ahead
        ahead = storage.at_rows(everywhere)
        # What is left after cancelling is as small as a rounding. With an offset for each state it
        # must be the same in every program, or the policy would not be the one that was solved.
        once = rounded if per_state else lambda x: x
        base = once(self.discounted(ahead))
        lift = once(self.leak * ahead) if here is None else here - base
        reward, payoff = [r - lift for r in self.reward], self.payoff
        if self.averages:
            reward = each(lambda r, lost: r - once(lost * base), reward, dynamics.shortfall)
            if rise is not None:
                mean = storage.dot(dynamics.onward, rise, lambda p, x: once(p * x))
                reward = each(jnp.add, reward, mean)
        else:
            if dynamics.terminated is not None:
                gone = [-once(self.discounted(x)) for x in storage.at_state(everywhere)]
                rise = self._ending_on(gone, rise)
            payoff = _add(payoff, rise)
            if self.exact and per_state:
                # The reward joins in too, so that all cancels before a small value is added.
                paid = storage.at_action(each(finite_part, reward))
                payoff = [[x + r for x in xs] for xs, r in zip(payoff or [], paid, strict=True)]
                reward = [jnp.where(r == -jnp.inf, r, 0) for r in reward]
            if self.risk is not None:
                reward = each(lambda r, excess: r + once(excess * base), reward, dynamics.excess)
        terminal_value = self.terminal_value - (ahead if here is None else here)
        return dataclasses.replace(
            self, reward=reward, payoff=payoff, terminal_value=terminal_value
        )

    def rise(self, offset: Array) -> Outcomes | None:
        """`γ (offset(s') − offset(s))`, or None if all states have one offset."""
        if len(offset) == 1:
            return None
        rises = self.transitions.storage.differences(offset)
        return jax.tree.map(lambda x: rounded(self.discounted(x)), rises)

    def for_loops(self) -> Self:
        """In the form that runs quickest, for a loop."""
        return self.transitions.storage.for_loops(self)

    def holding(self, states: Array, value: Array | float) -> Self:
        """With episodes also stopping in these states, for this value."""
        last = jnp.where(states & ~self.terminal, value, self.terminal_value)
        return dataclasses.replace(self, terminal=self.terminal | states, terminal_value=last)

    def tied(self, tie: Array | None) -> Self:
        """With all that is within `tie` of the best counted as the best."""
        return dataclasses.replace(self, tie=tie)

    def sealed(self, wall: float) -> Self:
        """With every way of ending the episode worth `wall` more."""
        dynamics, reward, payoff = self.transitions, self.reward, self.payoff
        if dynamics.terminated is not None:
            walls = self._ending_on(
                [jnp.asarray(wall, self.leak.dtype)] * len(dynamics.onward), None
            )
            if self.averages:
                reward = each(jnp.add, reward, dynamics.mean(walls))
            else:
                payoff = _add(payoff, walls)
        return dataclasses.replace(self, reward=reward, payoff=payoff)

    def _ending_on(self, values: list[Array], otherwise: Outcomes | None) -> Outcomes:
        terminated = self.transitions.terminated
        assert terminated is not None
        otherwise = otherwise or jax.tree.map(lambda _: 0, terminated)
        return [
            [jnp.where(ends, value, other) for ends, other in zip(group, others, strict=True)]
            for group, others, value in zip(terminated, otherwise, values, strict=True)
        ]

    # The equations.

    def outcome_values(self, value: Array) -> Outcomes:
        """`payoff + γ V(s')`, with no next value after a terminated outcome."""
        ahead = self.transitions.storage.at_next_state(scale(self.discount, value))
        if self.transitions.terminated is not None:
            ahead = self._ending_on([jnp.zeros((), value.dtype)] * len(ahead), ahead)
        worth = ahead if self.payoff is None else jax.tree.map(jnp.add, ahead, self.payoff)
        if not self.exact or self.tie is None:
            return worth
        ties = self.transitions.storage.at_state(self.tie)
        return list(map(_levelled, worth, self.transitions.probability, ties))

    def _reduce(self, outcomes: Outcomes) -> tuple[Actions, Actions | None]:
        dynamics, storage = self.transitions, self.transitions.storage
        groups = list(zip(outcomes, dynamics.probability, strict=True))
        if self.risk is not None:
            worth = [certainty_equivalent(xs, _shares(ps), self.risk) for xs, ps in groups]
            sure = storage.by_action(worth, 0)
            return each(lambda excess, x: scale(1 + excess, x), dynamics.excess, sure), None
        parts = [
            peak_and_mass(
                each(lambda x, p: jnp.where(p > 0, x, -jnp.inf), xs, ps),
                [jnp.where(p > 0, p, 1) for p in ps],
                self.temperature,
            )
            for xs, ps in groups
        ]
        peaks, masses = map(list, zip(*parts, strict=True))
        return storage.by_action(peaks, -jnp.inf), storage.by_action(masses, 1)

    def _ahead(self, value: Array) -> tuple[Actions, Actions | None]:
        """`Q − r` as `x + β log mass`. Keeping the mass apart saves `value` a log an action."""
        dynamics = self.transitions
        if self.averages:
            return [scale(self.discount, x) for x in dynamics.expect(value)], None
        if not self.exact or dynamics.dense is None or self.payoff is not None:
            return self._reduce(self.outcome_values(value))
        peak, masses, lost = dynamics.expect_exponential(value, self.temperature)
        quick = [jnp.broadcast_to(peak, m.shape) for m in masses], [m + (m == 0) for m in masses]
        return lax.cond(lost, lambda: self._reduce(self.outcome_values(value)), lambda: quick)

    def _with_mass(self, ahead: Actions, masses: Actions | None) -> Actions:
        if masses is None:
            return ahead
        return each(lambda x, mass: x + self.temperature * jnp.log(mass), ahead, masses)

    def action_values(self, value: Array) -> Actions:
        """Q, from the next step's V."""
        return each(jnp.add, self.reward, self._with_mass(*self._ahead(value)))

    def value(self, value: Array) -> Array:
        """V, from the next step's V."""
        ahead, weight = self._ahead(value)
        if self.weight is not None:
            weight = self.weight if weight is None else each(jnp.multiply, weight, self.weight)
        acting = soft_maximum(
            each(jnp.add, self.reward, ahead), weight, self.temperature, self.count
        )
        return jnp.where(self.terminal, self.terminal_value, acting)

    def sweep(self, value: Array, *, precise: bool = False) -> Array:
        """`value` for the solvers, which are never differentiated.

        Weights join the exponents. So do the exact backup's probabilities, where they are unrolled,
        which makes its two soft maxima one.
        """
        dynamics = self.transitions
        if self.exact and not dynamics.storage.by_term:
            return self.value(value)

        # Tied to `value`, or XLA would lift `β log weight` out of the loop as one array a term.
        temperature = jnp.where(jnp.isnan(value[0]), 0, self.temperature)

        def weighted(x: Array, weight: Array) -> Array:
            return x + jnp.where(weight > 0, temperature * jnp.log(weight), -jnp.inf)

        earned = self.reward if self.weight is None else each(weighted, self.reward, self.weight)
        if self.exact:
            actions = zip(earned, self.outcome_values(value), dynamics.probability, strict=True)
            terms = [
                x[0] + weighted(r, p[0])
                for r, xs, ps in actions
                for x, p in zip(xs, ps, strict=True)
            ]
        else:
            terms = each(jnp.add, earned, self._ahead(value)[0])
        acting = quick_soft_maximum(terms, self.temperature, self.count, precise)
        return jnp.where(self.terminal, self.terminal_value, acting)

    def hard_sweep(self, value: Array) -> Array:
        """`sweep` at temperature 0, without its exponentials."""
        return jnp.where(self.terminal, self.terminal_value, largest(self.action_values(value)))

    def choose(self, q: Actions, tie: Callable[[], Array] | None = None) -> Choice:
        """The policy `w exp((Q − V)/β)`. Actions within a tie of the best share it.

        `tie()` stands in for `self.tie`, and may be skipped unless some temperature is 0.
        """

        def normalise(tie: Callable[[], Array] | None = None) -> tuple[Array, Array]:
            own = None if self.tie is None else self.transitions.storage.at_rows(self.tie)
            return normaliser(q, self.weight, self.temperature, tie() if tie else own)

        if tie and self.transitions.storage.unrolled:
            # The branch also makes XLA compute Q, the peak and the mass once, and not again inside
            # each action's kernel.
            cold = anywhere(self.temperature == 0)
            by = lax.cond(cold, lambda: normalise(tie), normalise)
        else:
            by = normalise(tie)
        policy, log_policy = boltzmann(q, self.weight, self.temperature, by)
        return Choice(
            q,
            [jnp.where(self.terminal, 0, x) for x in policy],
            [jnp.where(self.terminal, -jnp.inf, x) for x in log_policy],
        )

    def bound(self, value: Array, choice: Choice) -> Array:
        """`E[Q] − β KL(policy ‖ w)`: the variational bound on V for a policy that is held fixed.

        The best policy makes it tight, so it has V's derivative, even among ties at β = 0.
        """
        q = self.action_values(value)
        # Masked by the policy, so that reverse mode need not work Q out again.
        mean = total(each(lambda p, q: p * jnp.where(p > 0, q, 0), choice.policy, q))
        acting = mean + self.temperature * self.bonus(choice)
        return jnp.where(self.terminal, finite_part(self.terminal_value), acting)

    def bonus(self, choice: Choice) -> Array:
        """`−KL(policy ‖ w)`, which under the counting prior is the entropy."""
        surprise = [-finite_part(log) for log in choice.log_policy]
        if self.weight is not None:
            surprise = each(lambda x, weight: x + jnp.log(weight), surprise, self.weight)
        if self.count is not None:
            surprise = [x - jnp.log(self.count) for x in surprise]
        return total(each(jnp.multiply, choice.policy, surprise))

    def believed(self, value: Array) -> Transitions:
        """The dynamics as the backup weighs them: each outcome by Q's derivative in its value."""
        if self.averages:
            return self.transitions
        outcomes = jax.tree.map(
            lambda x, p: jnp.broadcast_to(x, (*p.shape[:-1], len(self.temperature))),
            self.outcome_values(value),
            self.transitions.probability,
        )
        q, pullback = jax.vjp(lambda x: self._with_mass(*self._reduce(x)), outcomes)
        (weights,) = pullback([(x > -jnp.inf).astype(x.dtype) for x in q])
        excess = self.transitions.excess
        return self.transitions.reweighted(
            weights, each(jnp.zeros_like, excess) if self.exact else excess
        )


def _add(a: Outcomes | None, b: Outcomes | None) -> Outcomes | None:
    return (a or b) if a is None or b is None else jax.tree.map(jnp.add, a, b)


def _levelled(xs: list[Array], probabilities: list[Array], tie: Array) -> list[Array]:
    """With the outcomes that are within `tie` of the best raised to it. Derivatives are kept."""
    best = lax.stop_gradient(
        largest(each(lambda x, p: jnp.where(p > 0, x, -jnp.inf), xs, probabilities))
    )
    slopes = [finite_part(x) - lax.stop_gradient(finite_part(x)) for x in xs]
    return each(lambda x, slope: jnp.where(x > best - tie, best + slope, x), xs, slopes)


def _count(allowed: Actions, like: Array) -> Array:
    return jnp.maximum(total([ok.astype(like.dtype) for ok in allowed]), 1)


def _shares(probabilities: list[Array]) -> list[Array]:
    mass = total(probabilities)
    return [p / jnp.where(mass > 0, mass, 1) for p in probabilities]
