import chex
import numpy as np
import pytest

import cia_jax as cia

EDGES = {"state": [0, 0, 1], "action": [0, 1, 0], "next_state": [0, 1, 0]}
REWARD = np.array([[1.0, 2.0], [3.0, 4.0]])


@pytest.fixture
def read(tmp_path):
    def saved_and_read(**arrays):
        np.savez(tmp_path / "model.npz", **arrays)
        return cia.read_npz(tmp_path / "model.npz")

    return saved_and_read


@pytest.mark.parametrize(
    ("constructor", "arrays"),
    [
        (cia.MDP.from_dense, {"transitions": np.full((2, 2, 2), 0.5)}),
        (cia.MDP.from_edges, EDGES | {"n_states": 2}),
        (
            cia.MDP.from_successors,
            {"next_state": np.ones((2, 2, 1), int), "probability": np.ones((2, 2, 1))},
        ),
    ],
)
def test_arrays_are_a_constructors_arguments(read, constructor, arrays):
    model = read(**arrays, reward=REWARD)
    chex.assert_trees_all_equal(model.mdp, constructor(**arrays, reward=REWARD))


def test_labels_and_features(read):
    model = read(
        **EDGES, state_labels=["007", "NA"], features=REWARD[..., None], feature_names=["time"]
    )
    assert model.state("NA") == 1
    np.testing.assert_array_equal(model.weighted({"time": -1}).reward, -REWARD)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"P": REWARD}, "expected arrays named 'transitions'.*found 'P'"),
        (EDGES | {"rewards": REWARD}, "array 'rewards' is not one of"),
        (EDGES | {"next_state": [0, 1, 10**12]}, r"1,000,000,000,001 states.*would need \d+ TB"),
        (EDGES | {"state_labels": ["a"]}, "1 labels for a model with 2"),
        (EDGES | {"state_labels": np.array(["a", "b"], object)}, "allow_pickle"),
        (EDGES | {"features": REWARD}, r"features must be \[2, 2, F\]"),
    ],
)
def test_errors_name_the_file(read, arrays, message):
    with pytest.raises(ValueError, match=rf"model\.npz: .*{message}"):
        read(**arrays)


def test_another_kind_of_file(save):
    with pytest.raises(ValueError, match=r"not an \.npz archive"):
        cia.read_npz(save("state,action\n", "model.npz"))
