import jax
import numpy as np
import pytest

import cia_jax as cia

EVEN = np.full((3, 2, 3), 1 / 3)
TABLE = np.zeros((3, 2, 1), int)


def changed(array, index, value):
    array = np.array(array, float if isinstance(value, float | tuple) else None)
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda: cia.MDP.from_dense(changed(EVEN, (2, 1), (0.8, 0.15, 0.15))),
            "state 2, action 1 sums to 1.1",
        ),
        (
            lambda: cia.MDP.from_dense(changed(EVEN, (2, 1, 0), -0.1)),
            "state 2, action 1, next state 0 is -0.1",
        ),
        (lambda: cia.MDP.from_dense(EVEN.swapaxes(0, 1)), r"\(2, 3, 3\).*transpose"),
        (
            lambda: cia.MDP.from_dense(EVEN, changed(np.zeros((3, 2)), (1, 0), np.nan)),
            "reward at state 1, action 0 is nan",
        ),
        (
            lambda: cia.MDP.from_dense(EVEN, changed(np.zeros((3, 2)), (1, 0), np.inf)),
            "reward at state 1, action 0 is inf",
        ),
        (lambda: cia.MDP.from_dense(EVEN, np.zeros(3)), r"reward has shape \(3,\)"),
        (lambda: cia.MDP.from_dense(EVEN, np.full((3, 2), 1e300)), "too large for float32"),
        (lambda: cia.MDP.from_dense(EVEN, initial=[1, 1, 0]), "initial sums to 2"),
        (lambda: cia.MDP.from_dense(EVEN, terminal=[0, 2, 1]), "terminal at state 1 is 2"),
        (lambda: cia.MDP.from_dense(np.stack([EVEN] * 2), np.zeros((4, 3, 2))), "do not broadcast"),
        (
            lambda: cia.MDP.from_successors(changed(TABLE, (1, 1), -1), TABLE + 1),
            "state 1, action 1, outcome 0 is -1",
        ),
        (
            lambda: cia.MDP.from_successors(changed(TABLE, (1, 1), 3), TABLE + 1),
            "is 3, but must be .* 0 to 2",
        ),
        (lambda: cia.MDP.from_edges([0, 0], [0, 0], [0, 1]), "state 0, action 0 sums to 2"),
        (lambda: cia.MDP.from_edges([0], [0], [10**12]), "would need 32 TB"),
        (
            lambda: jax.jit(lambda table: cia.MDP.from_successors(table, TABLE + 1))(TABLE),
            "must be concrete",
        ),
        (lambda: cia.MDP.from_dense(EVEN).replace(probability=EVEN), "cannot be replaced"),
    ],
)
def test_bad_models_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize(
    "row", [np.array([0.1, 0.2, 0.7], np.float32).astype(float), [0.333333] * 3]
)
def test_rows_near_1_are_normalised(row, dtype):
    mdp = cia.MDP.from_dense(np.broadcast_to(row, (3, 1, 3)))
    np.testing.assert_allclose(np.asarray(mdp.probability).sum(-1), 1, rtol=2 * np.finfo(dtype).eps)


def test_a_model_does_not_follow_its_inputs():
    reward = np.zeros((3, 2), np.float32)
    mdp = cia.MDP.from_dense(EVEN, reward, terminal=[False, False, True])
    reward += 1
    assert not mdp.reward.any()
    np.testing.assert_array_equal(mdp.initial, [0.5, 0.5, 0])


def test_one_wide_state_pads_no_other():
    size = 100_000
    state = np.r_[np.zeros(size, int), 1:size]
    next_state = np.r_[:size, np.zeros(size - 1, int)]
    mdp = cia.MDP.from_edges(state, 0 * state, next_state, np.where(state == 0, 1 / size, 1))
    assert sum(table.size for table in jax.tree.leaves(mdp.layout)) < 8 * len(state)
