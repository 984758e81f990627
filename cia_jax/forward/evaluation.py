"""What a plan earns, and what it believes that it earns."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..model.storage import Actions
from ..model.transitions import Transitions
from ..numerics.failure import nan_unless
from ..numerics.pieces import each, largest, total
from ..numerics.records import record
from ..numerics.softmax import finite_part, scale, weigh
from ..planning.backup import Backup, Choice
from ..planning.plan import Plan, has_posterior, over_members, require_plan
from ..planning.policy import Policy
from ..planning.problem import Problem
from ..planning.solution import Solution, Status
from ..planning.stages import Stage, walk


@record
class Evaluation:
    """Figures `[...]` for episodes that start from `initial`."""

    expected_return: Array
    """The discounted return in the real dynamics, with the terminal value and without entropy."""
    entropy: Array
    """`E Σ γ^t (−log π)` in the real dynamics, in nats."""
    believed_return: Array
    """The posterior's mean return given the start. For the soft backup, `expected_return`."""

    @property
    def optimism(self) -> Array:
        """How much more the plan expects than it gets."""
        return self.believed_return - self.expected_return


@jax.jit
def evaluate(plan: Plan) -> Evaluation:
    """The return and entropy of a plan's policy. Reaching a dead end returns −inf."""

    def kernel(problem: Problem, solution: Solution) -> Evaluation:
        exact = plan.backup == "exact"
        run = _stationary if plan.horizon is None else _finite
        entropy, *returns = (
            weigh(problem.arrays.initial.T, x).sum(0)
            for x in run(problem, solution, [False, True] if exact else [False])
        )
        ok = solution.status == Status.CONVERGED
        believed = nan_unless(has_posterior(problem, solution) if exact else ok, returns[-1])
        return Evaluation(nan_unless(ok, returns[0]), nan_unless(ok, entropy), believed)

    return over_members(kernel, require_plan(plan))


def _earned(backup: Backup, dynamics: Transitions, choice: Choice, ahead: Actions | None) -> Array:
    """The policy's mean of the step's reward and `ahead`."""
    gains = backup.reward
    if backup.payoff is not None:
        gains = each(jnp.add, gains, dynamics.mean(backup.payoff))
    if ahead is not None:
        gains = each(jnp.add, gains, ahead)
    taken = [log > -jnp.inf for log in choice.log_policy]
    mean = total(each(lambda ok, p, x: jnp.where(ok, scale(p, x), 0), taken, choice.policy, gains))
    return jnp.where(
        backup.terminal, backup.terminal_value, jnp.where(largest(taken), mean, -jnp.inf)
    )


def _finite(problem: Problem, solution: Solution, beliefs: list[bool]) -> list[Array]:
    """The entropy and then each return, from every state."""

    def visit(later: list[Array], at: Stage) -> tuple[list[Array], None]:
        real, choice = at.plain, at.choice
        onward = total(each(jnp.multiply, choice.policy, real.transitions.pull(later[0])))
        sums = [choice.entropy + real.discounted(onward)]
        for believed, returns in zip(beliefs, later[1:], strict=True):
            dynamics = at.backup.believed(at.ahead) if believed else real.transitions
            ahead = [scale(real.discount, x) for x in dynamics.expect(returns)]
            sums.append(_earned(real, dynamics, choice, ahead))
        return sums, None

    backup = Backup.of(problem)
    last = [backup.zeros] + [backup.zeros + backup.terminal_value] * len(beliefs)
    return walk(problem, solution, visit, last, reverse=True)[0]


def _stationary(problem: Problem, solution: Solution, beliefs: list[bool]) -> list[Array]:
    plan = Policy.of(problem, solution)

    def summed(sources: list[Array], believed: bool) -> list[Array]:
        source = jnp.where(plan.resting, 0, jnp.stack(sources))
        if problem.method.linear == "iterative" and len(sources) == 2:
            sums = _entropy_then_return(plan, finite_part(source))
        else:
            # Side by side, the sums share each factorisation.
            rest, level, _ = jax.vmap(lambda b: plan.expected_sum(b, believed))(finite_part(source))
            sums = rest + level[:, None]
        # Only an optimist or a gambler walks into a dead end from a state of finite value.
        ruined = source[-1] == -jnp.inf
        if not plan.plain.averages:
            ruined = lax.stop_gradient(plan.chain(believed)).leading_to(ruined)
        *others, returns = sums
        return [*others, jnp.where(ruined, -jnp.inf, returns)]

    def earned(believed: bool) -> Array:
        return _earned(plan.plain, plan.dynamics(believed), plan.choice, None)

    real = summed([plan.choice.entropy, earned(False)], False)
    return real + (summed([earned(True)], True) if any(beliefs) else [])


def _entropy_then_return(plan: Policy, sources: Array) -> Array:
    """Both sums, by iteration. A value is the return plus β times the entropy, up to the prior and
    the risk, so the second has only to correct that guess."""
    chain, temperature = plan.chain(False).merged(), plan.plain.temperature
    # Where entropy outweighs the rewards, the subtraction would lose their digits.
    helps = (temperature * sources[0] <= 8 * jnp.abs(sources[1])).all(0)
    helps &= plan.plain.averages and plan.problem.method.prior == "counting"
    value = plan.solution.base.T, finite_part(plan.relative)

    def advance(guess: Array, source: Array) -> tuple[Array, Array]:
        left = source - jax.vmap(chain.drop)(guess)[0].sum(0)
        rest, level, _ = plan.expected_sum(left, False, jnp.abs(source))
        total = guess[0] + (guess[1] + (rest + level))
        parts = jnp.stack([value[0], value[1] - temperature * total])
        return lax.stop_gradient(jnp.where(helps, parts, 0)), total

    return lax.scan(advance, jnp.zeros_like(sources), sources)[1]
