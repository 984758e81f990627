import chex
import jax
import numpy as np
import pytest

import cia_jax as cia
from cia_jax.examples import GRIDWORLD

UP, RIGHT, DOWN, LEFT = range(4)


def test_the_default_grid_has_two_nearly_equal_routes():
    mdp, start = cia.examples.gridworld(), GRIDWORLD.state(0, 3)
    assert GRIDWORLD.shape == (5, 5)
    plan = cia.solve(mdp, temperature=np.array([0, 0.3]), horizon=140)
    q, visits = np.asarray(plan.q)[0, 0, start], np.asarray(cia.occupancy(plan).state)[1].sum(0)
    # Less than a quarter of one step's cost lies between them, and the long way is the better.
    assert 0 < q[UP] - q[RIGHT] < 0.25
    assert visits[GRIDWORLD.state(2, 1)] > 0.25
    assert visits[GRIDWORLD.state(2, 3)] > 0.1


def test_moves_slip_sideways_and_walls_stop_them():
    grid = cia.Grid.from_picture("S.\n#G")
    next_state, probability = grid.successors(slip=0.2)
    assert next_state[1, DOWN].tolist() == [2, 1, 0]
    assert next_state[0, DOWN].tolist() == [0, 1, 0]
    np.testing.assert_allclose(probability[1, DOWN], [0.8, 0.1, 0.1])


def test_a_picture_gives_starts_ends_and_rewards():
    mdp = cia.examples.from_picture("H S G", slip=0, goal_reward=5, hazard_reward=-7)
    assert mdp.initial.tolist() == [0, 1, 0]
    assert mdp.terminal.tolist() == [1, 0, 1]
    assert (mdp.reward + mdp.outcome_reward[..., 0])[1].tolist() == [-1, 4, -1, -8]


def test_an_open_grid_is_crossed_from_corner_to_corner():
    mdp = cia.examples.grid(3, 5, slip=0)
    assert np.flatnonzero(mdp.initial).tolist() == [0]
    assert np.flatnonzero(mdp.terminal).tolist() == [14]


def test_the_backups_disagree_on_the_gamble():
    for backup, risky in ("soft", 0.268941), ("exact", 0.787401):
        plan = cia.solve(cia.examples.gamble(), horizon=1, backup=backup)
        assert plan.policy[0, 0, 1] == pytest.approx(risky, abs=1e-6)


def test_the_bus_takes_batched_and_traced_costs():
    buses = cia.examples.bus(np.array([5.0, 9.0]), 2.0, n_states=4)
    np.testing.assert_allclose(buses.reward[:, 3], [[-0.006, -5], [-0.006, -9]], rtol=1e-6)
    traced = jax.jit(lambda cost: cia.examples.bus(cost, 2.0, n_states=4).reward)(9.0)
    np.testing.assert_allclose(traced, buses.reward[1], rtol=1e-6)


@pytest.mark.parametrize(
    "make",
    [
        lambda seed: cia.examples.random_mdp(5, 2, batch=3, seed=seed),
        lambda seed: cia.examples.random_mdp(5, 2, n_outcomes=3, seed=seed),
        lambda seed: cia.examples.random_grid(3, 4, seed=seed),
    ],
)
def test_random_models_follow_their_seed(make):
    chex.assert_trees_all_equal(make(1), make(1))
    assert not np.array_equal(make(1).reward, make(2).reward)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: cia.examples.from_picture("S.\n.x"), "row 2, column 2: 'x' is not one of"),
        (lambda: cia.examples.from_picture("S.\nG"), "row 2: 1 cells, not 2"),
        (lambda: cia.examples.from_picture("##"), "no free cell"),
        (lambda: cia.examples.gridworld(slip=1.5), "slip must be between 0 and 1"),
        (lambda: cia.examples.grid(0, 3), "at least 1"),
        (lambda: cia.examples.grid(10**6, 10**6), "would need .* TB"),
        (lambda: cia.examples.random_mdp(10**6), "would need .* TB"),
        (lambda: cia.examples.bus(n_states=10**12), "would need .* TB"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(ValueError, match=message):
        make()
