"""Many goals from one factorisation, against SciPy's dense solve."""

import jax
import numpy as np
import pytest

import cia_jax as cia
from tests.reference import close

NEIGHBOUR = cia.Grid.open(16, 17).neighbours()
N, GOALS = len(NEIGHBOUR), np.arange(16) * 17
LAST = np.where(np.arange(N) == GOALS[:, None], 2.0, -np.inf)
COST = np.random.default_rng(0).uniform(1.6, 3, (N, 5))


def model(scale):
    """Four moves, and a fifth action that stops."""
    table = np.column_stack([NEIGHBOUR, np.arange(N)])[..., None]
    stops = np.broadcast_to(np.arange(5)[:, None] == 4, table.shape)
    return cia.MDP.from_successors(table, np.ones(table.shape), -scale * COST, terminated=stops)


def expected(scale):
    matrix = np.eye(N)
    np.subtract.at(matrix, (np.arange(N)[:, None], NEIGHBOUR), np.exp(-scale * COST[:, :4]))
    return np.log(np.linalg.solve(matrix, np.exp(LAST - scale * COST[:, 4]).T)).T


def test_values_divergence_and_underflow(x64):
    def solve(scale):
        return cia.solve(model(scale), discount=1, terminal_value=LAST, throw=False)

    plan = solve(1)
    assert (plan.iterations == 1).all()
    close(plan.value, expected(1))
    close(plan.policy.sum(-1), 1)
    assert (solve(0.5).status == cia.Status.NO_FINITE_SOLUTION).all()
    # Past the range of exp(V), the general solver takes over.
    cold = solve(30)
    assert (cold.iterations > 1).all() and cold.value.min() < -1500
    ahead = np.concatenate([np.asarray(cold.value)[:, NEIGHBOUR], LAST[..., None]], -1)
    close(cold.value, np.logaddexp.reduce(ahead - 30 * COST, -1))


def test_the_likelihood_of_a_few_states_and_its_gradient(x64):
    task, state, action = np.array([[0, 3, 3, 15], [0, 20, 100, 7], [4, 1, 2, 3]])
    demos = cia.Demonstrations(state, action, task=task)

    def by_hand(scale):
        value = expected(scale)
        ahead = np.concatenate([value[:, NEIGHBOUR], LAST[..., None]], -1)
        return (ahead - scale * COST - value[..., None])[task, state, action].sum()

    def ours(scale):
        return cia.log_likelihood(cia.solve(model(scale), discount=1, terminal_value=LAST), demos)

    value, slope = jax.jit(jax.value_and_grad(ours))(1.0)
    close(value, by_hand(1))
    assert slope == pytest.approx((by_hand(1 + 1e-6) - by_hand(1 - 1e-6)) / 2e-6, rel=1e-7)
