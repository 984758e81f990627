"""Undiscounted problems in which some episodes need not end."""

import numpy as np
import pytest

import cia_jax as cia

INF, END = np.inf, 3


def solve(rows, temperature, **options):
    """Rows are (state, action, next state, probability, reward). State 3 is terminal."""
    transitions, reward = np.zeros((4, 2, 4)), np.zeros((4, 2))
    for state, action, next_state, probability, paid in rows:
        transitions[state, action, next_state], reward[state, action] = probability, paid
    mdp = cia.MDP.from_dense(
        transitions, reward, terminal=np.arange(4) == END, initial=np.eye(4)[0]
    )
    return cia.solve(mdp, temperature=temperature, discount=1, **options)


FINITE = {
    "a losing trap": ([(0, 0, 1, 1, 5), (0, 1, END, 1, -1), (1, 0, 1, 1, -1e-6)], 1, [-1, -INF]),
    "a trap that swings": (
        [(0, 0, 1, 1, 0), (0, 1, END, 1, -1), (1, 0, 2, 1, 1), (2, 0, 1, 1, -2)],
        0,
        [-1, -INF, -INF],
    ),
    "an exit that risks a trap": (
        [(0, 0, 0, 1, -1), (0, 1, END, 0.5, 0), (0, 1, 1, 0.5, 0), (1, 0, 1, 1, -1)],
        1,
        [-INF, -INF],
    ),
    "an absorbing goal": ([(0, 0, 0, 0.5, -1), (0, 0, 1, 0.5, -1), (1, 0, 1, 1, 0)], 1, [-2, 0]),
    "waiting beats leaving": ([(0, 0, 0, 1, 0), (0, 1, END, 1, -1)], 0, [0]),
    "leaving beats waiting": (
        [(0, 0, 0, 1, 0), (0, 1, 0, 0.9999, 1e-4), (0, 1, END, 1e-4, 1e-4)],
        0,
        [1],
    ),
    "a tiny cost of waiting": ([(0, 0, 0, 1, -1e-6), (0, 1, END, 1, -100)], 0, [-100]),
    "a trap that pays on entry": (
        [(0, 0, 0, 1, 0), (0, 1, 1, 1, 1), (1, 0, 1, 1, -1)],
        1,
        [np.log(1 + np.e / (1 - 1 / np.e)), -INF],
    ),
    "the same trap, and an exit": (
        [(0, 0, 0, 1, 0), (0, 1, 1, 1, 1), (1, 0, 1, 1, -1), (2, 0, 0, 1, 0), (2, 1, END, 1, 0.5)],
        0,
        [1, -INF, 1],
    ),
    "a loop whose mean is 0": (
        [(0, 0, 1, 1, 1), (1, 0, 0, 0.5, -0.5), (1, 0, 1, 0.5, -0.5)],
        1,
        [2 / 3, -1 / 3],
    ),
    "a bill that the horizon cuts off": (
        [(0, 0, 0, 1, 0), (0, 1, 1, 1, 1), (1, 0, END, 1, -2)],
        0,
        [1, -2],
    ),
}


@pytest.mark.parametrize("name", FINITE)
def test_values_are_the_limit_of_longer_horizons(name, dtype):
    rows, temperature, value = FINITE[name]
    np.testing.assert_allclose(
        solve(rows, temperature).value[: len(value)], value, rtol=1e-5, atol=1e-7
    )


GROWING = {
    "a paying loop": ([(0, 0, 0, 1, 1e-6), (0, 1, END, 1, 0)], 0),
    "a loop that swings": ([(0, 0, 1, 1, 2), (1, 0, 0, 1, -1), (0, 1, END, 1, 50)], 0),
    "entropy alone": ([(0, 0, 0, 1, -0.5), (0, 1, 0, 1, -0.5)], 1),
    "a free loop with a way out": ([(0, 0, 1, 1, 0), (1, 0, 0, 1, 0), (0, 1, END, 1, -5)], 1),
}


@pytest.mark.parametrize("name", GROWING)
def test_growth_is_shown(name, dtype):
    with pytest.raises(cia.ConvergenceError, match="no finite solution"):
        solve(*GROWING[name])


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_cycle_with_no_limit_is_neither_solved_nor_infinite(temperature, dtype):
    plan = solve([(0, 0, 1, 1, 1), (1, 0, 0, 1, -1)], temperature, throw=False)
    assert plan.status in (cia.Status.OUT_OF_ITERATIONS, cia.Status.OUT_OF_PRECISION)
    assert temperature or plan.status == cia.Status.OUT_OF_ITERATIONS


def test_waiting_is_averaged_with_a_round_trip_that_costs_nothing(dtype):
    rows = [(0, 0, 0, 1, 0), (0, 1, 1, 1, -1), (1, 0, 0, 1, 1), (1, 1, 1, 1, 0)]
    first = np.log((1 + 1 / np.e) / 2)
    np.testing.assert_allclose(
        solve(rows, 1, prior="uniform").value[:2], [first, first + 1], rtol=1e-5
    )


def test_long_shortest_paths_converge_once_the_residual_is_0():
    size = 400
    state = np.arange(1, size)
    mdp = cia.MDP.from_edges(
        state, 0 * state, state - 1, reward=-np.ones((size, 1)), terminal=np.arange(size) == 0
    )
    np.testing.assert_array_equal(cia.solve(mdp, temperature=0, discount=1).value, -np.arange(size))


def test_an_episode_that_never_ends_has_infinite_visits():
    rows = [
        (0, 0, 0, 0.5, -1),
        (0, 0, 1, 0.5, -1),
        (1, 0, 1, 1, 0),
        (1, 1, 1, 1, 0),
        (2, 0, 2, 1, 0),
    ]
    plan = solve(rows, 0)
    np.testing.assert_allclose(cia.occupancy(plan).state, [2, INF, 0, 0])
    figures = cia.evaluate(plan)
    assert (figures.expected_return, figures.entropy) == (-2, INF)


def test_caution_can_make_a_loop_that_ends_worth_minus_infinity():
    plan = solve([(0, 0, 0, 0.5, -1), (0, 0, END, 0.5, -1)], 0, risk=[-0.5, -1.0, 0.5])
    cautious, bold = (np.log(0.5 / (np.exp(risk) - 0.5)) / risk for risk in (-0.5, 0.5))
    np.testing.assert_allclose(plan.value[:, 0], [cautious, -INF, bold], rtol=1e-5)


def test_ties_share_the_probability_so_the_policy_arrives(dtype):
    plan = cia.solve(
        cia.from_gymnasium("FrozenLake8x8-v1"), temperature=[0, 1], discount=1, throw=False
    )
    assert plan.status.tolist() == [cia.Status.CONVERGED, cia.Status.NO_FINITE_SOLUTION]
    np.testing.assert_allclose(plan.value[0, 0], 1, rtol=1e-5)
    np.testing.assert_allclose(cia.evaluate(plan).expected_return[0], 1, rtol=1e-5)


def test_a_large_free_region_is_not_overshot(dtype):
    from gymnasium.envs.toy_text.frozen_lake import generate_random_map

    mdp = cia.from_gymnasium("FrozenLake-v1", desc=generate_random_map(14, 0.9, seed=1))
    value = cia.solve(mdp, temperature=0, discount=1).value
    assert 0.1 < value[0] <= value.max() < 1 + 1e-6
    np.testing.assert_allclose(
        value, cia.start_value(mdp, temperature=0, horizon=40_000), atol=1e-4
    )
