"""Ordinary dynamic programming on the grid, against QuantEcon and mdpax if installed."""

from importlib.util import find_spec

import jax.numpy as jnp
import numpy as np
import scipy.sparse

import cia_jax as cia

from .measure import Side, Workload, best_of
from .problems import grid

DISCOUNT, ERROR = 0.99, 0.01


def hard(n_states):
    mdp, arrays = grid(n_states)
    arrays = [np.asarray(x) for x in arrays]
    truth = true_values(*arrays)
    tolerance = ERROR / np.abs(truth).max()

    def ours(**options):
        return lambda: cia.solve(mdp, temperature=0, discount=DISCOUNT, **options).value

    sides = [Side("cia_jax", ours(tolerance=tolerance)), Side("cia_jax, to rounding", ours())]
    for module, settings in (("quantecon", quantecon), ("mdpax", mdpax)):
        if find_spec(module):
            # Each peer gets the quickest of its settings that meets the error.
            fair = [s for s in settings(*arrays) if np.abs(s.run() - truth).max() < ERROR]
            sides.append(min(fair, key=lambda side: best_of(side.run, 1)))
    return Workload(sides, rtol=0, atol=ERROR, truth=truth)


def matrix_of(next_state, probability):
    """`[S · A, S]`, in float64."""
    starts = np.arange(0, next_state.size + 1, next_state.shape[-1])
    return scipy.sparse.csr_matrix((probability.ravel().astype(float), next_state.ravel(), starts))


def true_values(next_state, probability, reward):
    """By value iteration in float64, to a hundredth of the error that is allowed."""
    matrix, value, change = matrix_of(next_state, probability), np.zeros(len(reward)), np.inf
    while change > (1 - DISCOUNT) * ERROR / 100:
        better = (reward + DISCOUNT * (matrix @ value).reshape(reward.shape)).max(-1)
        value, change = better, np.abs(better - value).max()
    return value


def quantecon(next_state, probability, reward):
    from quantecon.markov import DiscreteDP

    matrix, pairs = matrix_of(next_state, probability), np.indices(reward.shape).reshape(2, -1)
    problem = DiscreteDP(reward.ravel().astype(float), matrix, DISCOUNT, *pairs)
    for k in (10, 20, 40, 80):
        for epsilon in (2 * ERROR, 20 * ERROR):
            options = {"epsilon": epsilon, "k": k, "max_iter": 10_000}
            name = f"QuantEcon (modified policy iteration, k={k})"
            yield Side(name, lambda options=options: problem.solve("mpi", **options).v)
    yield Side("QuantEcon (policy iteration)", lambda: problem.solve("pi").v)


def mdpax(next_state, probability, reward):
    from mdpax.core.problem import Problem
    from mdpax.solvers import ValueIteration

    table, chances, paid = map(jnp.asarray, (next_state, probability[0, 0], reward))

    class Grid(Problem):
        name = "grid"

        def _construct_state_space(self):
            return jnp.arange(len(table))

        def _construct_action_space(self):
            return jnp.arange(table.shape[1])

        def _construct_random_event_space(self):
            return jnp.arange(table.shape[2])

        def state_to_index(self, state):
            return state[0]

        def random_event_probability(self, state, action, random_event):
            return chances[random_event[0]]

        def transition(self, state, action, random_event):
            return table[state[0], action[0], random_event], paid[state[0], action[0]]

    options = {"convergence_test": "max_diff", "jax_double_precision": False, "verbose": 0}
    for batch in (1024, len(table)):
        solver = ValueIteration(
            Grid(), gamma=DISCOUNT, epsilon=0.9 * ERROR, max_batch_size=batch, **options
        )

        def run(solver=solver):
            solver.values, solver.iteration = jnp.zeros_like(solver.values), 0
            return solver.solve(max_iterations=10_000).values

        yield Side(f"mdpax (value iteration, batches of {batch})", run)
