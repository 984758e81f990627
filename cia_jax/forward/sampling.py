"""Sampling episodes from a plan."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..model import checks
from ..model.drawing import Urns, next_states, pick
from ..model.memory import require_memory
from ..model.storage import Actions
from ..model.transitions import Transitions
from ..numerics.records import is_traced, record
from ..numerics.softmax import scale
from ..planning.backup import Backup
from ..planning.plan import Plan, over_members, require_plan
from ..planning.policy import Policy
from ..planning.problem import Problem
from ..planning.solution import Solution
from ..planning.stages import Stage, walk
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
    return _sample(key, require_plan(plan), episodes, steps, believed=False)


def sample_posterior(
    key: Array, plan: Plan, episodes: int = 1000, steps: int | None = None
) -> Episodes:
    """Draws trajectories given that every step was optimal. Needs the exact backup."""
    require_plan(plan).require_posterior("sample_posterior")
    return _sample(key, plan, episodes, steps, believed=True)


def _sample(key: Array, plan: Plan, episodes: int, steps: int | None, believed: bool) -> Episodes:
    key, episodes = checks.key(key), checks.count("episodes", episodes, 1)
    steps = plan.horizon if steps is None else checks.count("steps", steps, 1)
    if steps is not None and plan.horizon is not None and steps > plan.horizon:
        raise ValueError(f"steps is {steps}, but the plan's horizon is {plan.horizon}")

    def run(steps: int) -> Episodes:
        n_bytes = 2 * (8 + 3 * plan.temperature.dtype.itemsize) * math.prod(plan.batch_shape)
        require_memory(n_bytes * episodes * steps, f"{episodes:,} episodes of {steps:,} steps")
        return _episodes(key, plan, episodes, steps, believed)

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


class _Walkers(NamedTuple):
    """Arrays `[N, L]`."""

    state: Array
    """−1 once the episode has ended."""
    discount: Array
    total: Array


class _World(NamedTuple):
    """What stays the same from step to step."""

    problem: Problem
    backup: Backup
    uniforms: Array
    """`[T+1, 2, N, L]`: for the first state, and then for each step's action and outcome."""

    def begin(self, solution: Solution, believed: bool) -> tuple[_Walkers, Array]:
        start, ok = origin(self.problem, solution, believed)
        uniform = self.uniforms[0, 0]
        state = Urns.of(start[:, None]).draw(uniform, jnp.int32(0), 1, len(start))
        state = jnp.where(ok, state, -1)
        total = jnp.where(ok, jnp.zeros_like(uniform), jnp.nan)
        return self.stop(_Walkers(state, jnp.ones_like(total), total), False), state

    def stop(self, walkers: _Walkers, forced: Array | bool) -> _Walkers:
        """Ends the episodes that are in a terminal state or `forced`, and pays them."""
        state, backup = walkers.state, self.backup
        ends = (state >= 0) & (forced | pick(backup.terminal, state))
        last = jnp.where(ends, scale(walkers.discount, pick(backup.terminal_value, state)), 0)
        return _Walkers(jnp.where(ends, -1, state), walkers.discount, walkers.total + last)

    def stepper(self, policy: Actions, dynamics: Transitions) -> Callable:
        storage, given = dynamics.storage, self.problem.arrays
        n_states, n_actions = storage.n_states, storage.n_actions
        actions = Urns.of(jnp.concatenate(policy))
        outcomes = Urns.of_outcomes(storage, dynamics.probability)

        def advance(walkers: _Walkers, step: Array) -> tuple[_Walkers, tuple]:
            state, uniform = jnp.maximum(walkers.state, 0), self.uniforms[step + 1]
            action = actions.draw(uniform[0], state, n_states, n_actions)
            acts, action = (walkers.state >= 0) & (action >= 0), jnp.maximum(action, 0)
            first, stride, width = storage.find(state, action)
            slot = first + stride * outcomes.draw(uniform[1], first, stride, width)

            paid = given.reward + (0 if given.step_reward is None else given.step_reward[:, step])
            paid = jnp.concatenate(storage.per_action(paid)).reshape(-1, len(paid))
            reward = pick(paid, action * n_states + state)
            if given.outcome_reward is not None:
                reward += pick(storage.flatten(storage.arrange(given.outcome_reward)), slot)
            reward = jnp.where(acts, reward, 0)
            stranded = jnp.where((walkers.state >= 0) & ~acts, -jnp.inf, 0)
            total = walkers.total + scale(walkers.discount, reward) + stranded
            arrived = jnp.where(acts, next_states(storage, slot), -1).astype(jnp.int32)
            walkers = _Walkers(arrived, self.backup.discounted(walkers.discount), total)
            ends = dynamics.terminated is not None and pick(
                storage.flatten(dynamics.terminated), slot
            )
            return self.stop(walkers, ends), (arrived, jnp.where(acts, action, -1), reward)

        return advance


@jax.jit(static_argnums=(2, 3, 4))
def _episodes(key: Array, plan: Plan, episodes: int, steps: int, believed: bool) -> Episodes:
    def kernel(problem: Problem, solution: Solution, uniforms: Array) -> Episodes:
        backup = Backup.of(problem)
        if solution.resting is not None:
            backup = backup.holding(solution.resting.T, 0)
        world = _World(problem, backup, jnp.moveaxis(uniforms, 0, -1))
        walkers, first = world.begin(solution, believed)

        def visit(walkers: _Walkers, at: Stage) -> tuple:
            dynamics = at.backup.believed(at.ahead) if believed else at.plain.transitions
            return world.stepper(at.choice.policy, dynamics)(walkers, at.step)

        if plan.horizon is None:
            policy = Policy.of(problem, solution)
            advance = world.stepper(policy.choice.policy, policy.dynamics(believed))
            walkers, rows = lax.scan(advance, walkers, jnp.arange(steps))
            state, action, reward = (x.T for x in rows)
        else:
            walkers, rows = walk(problem, solution, visit, walkers, steps=steps)
            state, action, reward = (x.mT for x in rows)
        return Episodes(
            state=jnp.concatenate([first.T[..., None], state], axis=-1),
            action=action,
            reward=jnp.where(first.T[..., None] < 0, jnp.nan, reward),
            total_return=world.stop(walkers, steps == plan.horizon).total.T,
            ended=((walkers.state < 0) & (first >= 0)).T,
        )

    shape = steps + 1, *plan.batch_shape, 2, episodes
    uniforms = jax.random.uniform(key, shape, plan.temperature.dtype)
    return over_members(kernel, plan, jnp.moveaxis(uniforms, 0, -3))
