import numpy as np
import pytest
from quantecon.markov import DiscreteDP
from scipy import sparse

import cia_jax as cia

RNG = np.random.default_rng(0)
# As many actions as states, so that a mixed-up axis cannot show as a wrong shape.
P = RNG.dirichlet(np.ones(3), (3, 3))  # [S, A, S]
R = RNG.standard_normal((3, 3))
BY_ACTION = P.swapaxes(0, 1)
SPARSE = [sparse.csr_matrix(matrix) for matrix in BY_ACTION]


def assert_model(mdp, reward):
    """Two steps of dynamic programming see every probability and reward."""
    q = cia.solve(mdp, temperature=0, horizon=2).q[0]
    np.testing.assert_allclose(q, reward + P @ reward.max(axis=1), atol=1e-5)


@pytest.mark.parametrize("matrices", [SPARSE, sparse.coo_array(P.reshape(9, 3))])
def test_scipy(matrices):
    assert_model(cia.from_scipy(matrices, R), R)


def test_sparse_input_is_never_made_dense():
    mdp = cia.from_scipy([sparse.eye_array(300_000)])
    assert mdp.probability.shape == (300_000,)


@pytest.mark.parametrize("transitions", [BY_ACTION, SPARSE])
def test_mdptoolbox(transitions):
    assert_model(cia.from_mdptoolbox(transitions, R), R)


def test_mdptoolbox_rewards_for_states_and_for_outcomes():
    np.testing.assert_allclose(cia.from_mdptoolbox(BY_ACTION, R[0]).reward, R[0, :, None], 1e-6)
    outcome = RNG.standard_normal((3, 3, 3))
    for reward in outcome, [sparse.csr_array(matrix) for matrix in outcome]:
        assert_model(cia.from_mdptoolbox(SPARSE, reward), (BY_ACTION * outcome).sum(-1).T)


def test_quantecon_in_both_forms():
    reward = np.where(np.eye(3, k=1), -np.inf, R)
    anything = np.where(np.isinf(reward)[..., None], 0.7, P)
    assert_model(cia.from_quantecon(DiscreteDP(reward, anything, 0.9)), reward)
    state, action = np.nonzero(np.isfinite(reward))
    pairs = R[state, action], sparse.csr_matrix(P[state, action])
    assert_model(cia.from_quantecon(*pairs, state, action), reward)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: cia.from_scipy(sparse.eye_array(4, 3)), r"must be \[S·A, S\], not \(4, 3\)"),
        (lambda: cia.from_mdptoolbox(np.ones((3, 2, 3)), R), r"action 0's matrix is \(2, 3\)"),
        (lambda: cia.from_mdptoolbox({1: P[0]}, R), "keys must be the actions 0 to 0"),
        (lambda: cia.from_quantecon(R), "a DiscreteDP, or both R and Q"),
        (lambda: cia.from_quantecon(R[0], P[0]), "needs s_indices and a_indices"),
        (lambda: cia.from_quantecon(R[0], P[0], [0, 1, 2], [0, 0, 10**12]), "would need"),
    ],
)
def test_bad_input(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.filterwarnings("ignore:the matrix subclass")
def test_mdptoolbox_dicts_and_numpy_matrices():
    cycle = {1: np.roll(np.eye(3), 1, axis=1), 0: np.eye(3)}
    mdp = cia.from_mdptoolbox(cycle, np.matrix([[1, 5], [2, 0], [3, 1]]))
    np.testing.assert_allclose(cia.solve(mdp, temperature=0, discount=0.5).value, [7, 4, 6], 1e-5)
    by_action = {action: np.matrix(BY_ACTION[action]) for action in (2, 0, 1)}
    assert_model(cia.from_mdptoolbox(by_action, np.matrix(R)), R)
    assert_model(cia.from_mdptoolbox(by_action, by_action), (P**2).sum(-1))
    assert_model(cia.from_scipy(by_action, np.matrix(R)), R)
