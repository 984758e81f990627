"""Sampling episodes from a plan."""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..model import checks
from ..model.dynamics import Dynamics
from ..model.inverse_cdf import InverseCDF
from ..model.memory import require_device_memory
from ..model.rows import rows_pay
from ..model.storage import Actions, pick
from ..numerics.records import record
from ..numerics.softmax import discounted, scale
from ..numerics.unstable import is_traced
from ..planning.plan import Plan, over_members, require_plan, stage_of
from ..planning.problem import Problem
from ..planning.solution import Solution
from ..planning.stages import Stage
from ..planning.terms import terms_of
from .marginals import origin

# With no horizon and no `steps`, episodes run until they end or the discount has fallen this far.
_NEGLIGIBLE = 1e-4
_TRIAL_STEPS = (128, 1024, 10_000)


@record
class Episodes:
    """N episodes of up to T steps for each member. One that failed has −1 and NaN throughout."""

    state: Array
    """`[..., N, T+1]`: up to and including the state in which the episode stopped, then −1."""
    action: Array
    """`[..., N, T]`, and −1 once the episode has stopped."""
    reward: Array
    """`[..., N, T]`: each step's reward, with its outcome's, undiscounted. 0 once stopped."""
    total_return: Array
    """`[..., N]`: discounted, with the terminal value unless `steps` cut the episode short."""
    ended: Array
    """`[..., N]`: whether it reached a terminal state, a terminated outcome or a dead end."""

    @property
    def length(self) -> Array:
        """`[..., N]`: the number of actions taken."""
        return (self.action >= 0).sum(-1)


def rollout(key: Array, plan: Plan, episodes: int = 1000, steps: int | None = None) -> Episodes:
    """Runs the policy in the real dynamics, starting from `initial`.

    `steps` defaults to the horizon. With none, it is enough for every episode to end or for the
    discount to fall below 1e-4, and must be given under `jit` or if that passes 10,000.
    """
    return _sample(key, require_plan(plan), episodes, steps, tilted=False)


def sample_posterior(
    key: Array, plan: Plan, episodes: int = 1000, steps: int | None = None
) -> Episodes:
    """Draws trajectories given that every step was optimal. Needs the exact backup."""
    require_plan(plan).require_posterior("sample_posterior")
    return _sample(key, plan, episodes, steps, tilted=True)


def _sample(key: Array, plan: Plan, episodes: int, steps: int | None, tilted: bool) -> Episodes:
    key, episodes = checks.key(key), checks.count("episodes", episodes, 1)
    steps = plan.horizon if steps is None else checks.count("steps", steps, 1)
    if steps is not None and plan.horizon is not None and steps > plan.horizon:
        raise ValueError(f"steps is {steps}, but the plan's horizon is {plan.horizon}")

    def run(steps: int) -> Episodes:
        n_bytes = 2 * (8 + 3 * plan.temperature.dtype.itemsize) * math.prod(plan.batch_shape)
        what = f"{episodes:,} episodes of {steps:,} steps"
        require_device_memory(n_bytes * episodes * steps, what, plan)
        return _episodes(key, plan, episodes, steps, tilted)

    if steps is not None:
        return run(steps)
    # A longer run repeats the same draws and then goes on, so trying again biases nothing.
    for steps in _TRIAL_STEPS:
        result = run(steps)
        if is_traced(result):
            raise ValueError("under a JAX transformation, a plan with no horizon needs steps")
        matters = np.asarray(plan.discount)[..., None] ** steps > _NEGLIGIBLE
        if not (
            matters & ~np.asarray(result.ended) & (np.asarray(result.state)[..., -1] >= 0)
        ).any():
            return _trimmed(result)
    raise ValueError(f"some episodes are still going after {steps:,} steps: give steps")


def _trimmed(episodes: Episodes) -> Episodes:
    e = jax.device_get(episodes)
    steps = max(1, e.length.max())
    rows = e.state[..., : steps + 1], e.action[..., :steps], e.reward[..., :steps]
    return jax.device_put(Episodes(*rows, e.total_return, e.ended))


class _Move(NamedTuple):
    """One step of every episode, `[N, L]`. Where there is no action to take, that is −1."""

    action: Array
    reward: Array
    next_state: Array
    terminated: Array


class _Outcomes(NamedTuple):
    """A problem's outcomes as lists to draw from."""

    problem: Problem
    chances: InverseCDF
    reward: Array | None
    terminated: Array | None

    @classmethod
    def of(cls, problem: Problem, dynamics: Dynamics) -> Self:
        storage, paid, ends = problem.storage, problem.mdp.outcome_reward, dynamics.terminated
        return cls(
            problem,
            InverseCDF.of_outcomes(storage, dynamics.probability),
            None if paid is None else storage.flatten(storage.per_outcome(paid)),
            None if ends is None else storage.flatten(ends),
        )

    def move(self, actions: InverseCDF, state: Array, step: Array, uniform: Array) -> _Move:
        """Draws an action and then its outcome, by two uniform numbers for each episode."""
        storage, extra = self.problem.storage, self.problem.options.step_reward
        n_rows = len(actions.totals) // storage.n_actions
        action = actions.draw(uniform[0], state, n_rows, storage.n_actions)
        first, stride, width = storage.find(state, jnp.maximum(action, 0))
        slot = first + stride * self.chances.draw(uniform[1], first, stride, width)

        paid = storage.per_action(self.problem.mdp.reward)
        paid = (paid if extra is None else paid + storage.per_action(extra, step)).joined()
        reward = pick(paid.reshape(-1, paid.shape[-1]), action * n_rows + state)
        reward += 0 if self.reward is None else pick(self.reward, slot)
        ends = (
            jnp.zeros_like(slot, bool) if self.terminated is None else pick(self.terminated, slot)
        )
        return _Move(action, reward, storage.state_at(slot), ends)


def _choices(policy: Actions) -> InverseCDF:
    return InverseCDF.of(policy.joined())


def _mover(
    problem: Problem, solution: Solution, episodes: int, steps: int, tilted: bool
) -> Callable:
    """A function `(state, step, uniform) -> _Move`, which works out no more policy than it must."""
    n_lanes, horizon = problem.n_lanes, problem.options.horizon

    def where_episodes_are(state: Array, step: Array, uniform: Array) -> _Move:
        lane = jnp.arange(n_lanes, dtype=jnp.int32).repeat(episodes)
        rows, uniform = problem.at_rows(lane, state.T.ravel()), uniform.mT.reshape(2, 1, -1)
        at = stage_of(rows, solution, step)
        outcomes, actions = _Outcomes.of(rows, at.dynamics(tilted)), _choices(at.policy.probability)
        move = outcomes.move(actions, jnp.zeros_like(lane)[None], step, uniform)
        return jax.tree.map(lambda x: x.reshape(n_lanes, episodes).T, move)

    if rows_pay(problem.storage, episodes * steps, 1 if horizon is None else steps):
        return where_episodes_are
    if horizon is None:
        at = stage_of(problem, solution, None)
        outcomes, actions = (
            _Outcomes.of(problem, at.dynamics(tilted)),
            _choices(at.policy.probability),
        )
        return lambda *now: outcomes.move(actions, *now)

    terms = terms_of(problem)
    real = _Outcomes.of(problem, terms.dynamics)

    def everywhere(state: Array, step: Array, uniform: Array) -> _Move:
        at = Stage.of(terms, problem.options.step_reward, solution, step)
        outcomes = _Outcomes.of(problem, at.dynamics(tilted)) if tilted else real
        return outcomes.move(_choices(at.policy.probability), state, step, uniform)

    return everywhere


class _Walkers(NamedTuple):
    """Arrays `[N, L]`."""

    state: Array
    """−1 once the episode has ended."""
    discount: Array
    total: Array


@jax.jit(static_argnums=(2, 3, 4))
def _episodes(key: Array, plan: Plan, episodes: int, steps: int, tilted: bool) -> Episodes:
    def kernel(problem: Problem, solution: Solution, uniforms: Array) -> Episodes:
        terms, uniforms = terms_of(problem), jnp.moveaxis(uniforms, 0, -1)
        mover = _mover(problem, solution, episodes, steps, tilted)
        # Resting for ever is an end too, and is worth 0.
        resting = False if solution.resting is None else solution.resting.T & ~terms.terminal
        stops, prize = terms.terminal | resting, jnp.where(resting, 0, terms.terminal_value)

        def stopped(walkers: _Walkers, forced: Array | bool) -> _Walkers:
            """Ends the episodes that are in a terminal state or `forced`, and pays them."""
            state, discount, total = walkers
            ends = (state >= 0) & (forced | pick(stops, state))
            total += jnp.where(ends, scale(discount, pick(prize, state)), 0)
            return _Walkers(jnp.where(ends, -1, state), discount, total)

        def advance(walkers: _Walkers, inputs: tuple[Array, Array]) -> tuple[_Walkers, tuple]:
            move, going = mover(jnp.maximum(walkers.state, 0), *inputs), walkers.state >= 0
            acts = going & (move.action >= 0)
            reward, arrived = jnp.where(acts, move.reward, 0), jnp.where(acts, move.next_state, -1)
            earned = jnp.where(going & ~acts, -jnp.inf, scale(walkers.discount, reward))
            discount = discounted(terms.discount, walkers.discount)
            walkers = stopped(_Walkers(arrived, discount, walkers.total + earned), move.terminated)
            return walkers, (arrived, jnp.where(acts, move.action, -1), reward)

        start, ok = origin(problem, solution, tilted)
        first = InverseCDF.of(start[:, None]).draw(uniforms[0, 0], jnp.int32(0), 1, len(start))
        first, total = jnp.where(ok, first, -1), jnp.where(ok, 0 * uniforms[0, 0], jnp.nan)
        walkers = stopped(_Walkers(first, jnp.ones_like(total), total), False)
        walkers, rows = lax.scan(
            advance, walkers, (jnp.arange(steps, dtype=jnp.int32), uniforms[1:])
        )
        state, action, reward = (x.T for x in rows)
        return Episodes(
            state=jnp.concatenate([first.T[..., None], state], axis=-1),
            action=action,
            reward=jnp.where(first.T[..., None] < 0, jnp.nan, reward),
            total_return=stopped(walkers, steps == plan.horizon).total.T,
            ended=((walkers.state < 0) & (first >= 0)).T,
        )

    # For each member: two numbers for the first state, and then for each step's action and outcome.
    shape = steps + 1, *plan.batch_shape, 2, episodes
    uniforms = jax.random.uniform(key, shape, plan.temperature.dtype)
    return over_members(kernel, plan, jnp.moveaxis(uniforms, 0, -3))
