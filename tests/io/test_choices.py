import dataclasses

import numpy as np
import pandas as pd
import pytest

import cia_jax as cia

CLEAN = """\
episode,step,state,action,weight
a,0,007,NA,1.5
a,1,NA,end,1.5
b,0,007,end,2
"""


@pytest.fixture(scope="module")
def model():
    rows = [("007", "NA", "NA"), ("007", "end", "end"), ("NA", "end", "end")]
    frame = pd.DataFrame(rows, columns=["state", "action", "next_state"])
    return cia.read_transitions(frame, goal="end")


@pytest.mark.parametrize(
    "text", [CLEAN, "\ufeffTrips\r\n\r\n" + CLEAN.translate({44: ";", 46: ",", 10: "\r\n"})]
)
def test_labels_become_the_models_numbers(save, model, text):
    choices, tasks = cia.read_choices(save(text), model, horizon=2)
    assert tasks is None
    assert choices.state.tolist() == [0, 1, 0]
    assert choices.action.tolist() == [0, 1, 1]
    assert choices.episode.tolist() == [0, 0, 1]
    assert choices.step.tolist() == [0, 1, 0]
    assert choices.weight.tolist() == [1.5, 1.5, 2]


def test_tasks_are_numbered_as_first_seen(model):
    frame = pd.DataFrame({"At": "007", "action": "end", "task": ["y", "x", "y"]})
    choices, tasks = cia.read_choices(frame, model, columns={"state": "At"})
    assert choices.task.tolist() == [0, 1, 0]
    assert list(tasks) == ["y", "x"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("b,0,007", "b,0,7", "row 4, column 'state': '7' is not one of the model's states"),
        ("b,0,007", "b,0,end", "row 4, column 'state': 'end' ends the episode"),
        ("NA,end", "NA,NA", "row 3, column 'action': 'NA' is not an action of state 'NA'"),
        ("NA,end", "NA,fly", "row 3, column 'action': 'fly' is not an action.*which has 'end'"),
        ("a,1", "a,2", "row 3, column 'step': '2' is past a horizon of 2"),
        ("a,1", "a,0.5", "row 3, column 'step': '0.5' is not a step"),
        ("end,2", "end,-2", "row 4, column 'weight': '-2' is not a finite count"),
        ("step", "day", "need a column 'step'"),
        ("episode", "task", "row 2, column 'task': 'a' is not one of the model's states"),
    ],
)
def test_errors_give_the_file_row_and_column(save, model, old, new, message):
    with pytest.raises(ValueError, match=rf"table\.csv.*{message}"):
        cia.read_choices(save(CLEAN.replace(old, new)), model, horizon=2, tasks_are_goals=True)


def test_a_forbidden_action_is_reported_with_its_row(save, model):
    mdp = model.mdp.replace(reward=[[0, -np.inf], [0, 0], [0, 0]])
    with pytest.raises(ValueError, match="row 4, column 'action': 'end' is forbidden"):
        cia.read_choices(save(CLEAN), dataclasses.replace(model, mdp=mdp))


@pytest.mark.parametrize("name", ["weights", "count", "N", "Frequency"])
def test_a_misspelt_weight_is_pointed_out(save, model, name):
    path = save(CLEAN.replace("weight", name))
    with pytest.warns(UserWarning, match=f"'{name}' is not read as 'weight'"):
        cia.read_choices(path, model)
    cia.read_choices(path, model, columns={"weight": None})


def test_results_come_back_under_the_labels(model):
    table = cia.policy_table(model, cia.solve(model.mdp, horizon=2), step=0)
    assert table["state"].tolist() == ["007", "007", "NA", "end"]
    assert table["action"].fillna("").tolist() == ["NA", "end", "end", ""]
    np.testing.assert_allclose(table["value"], [np.log(2), np.log(2), 0, 0], atol=1e-6)
    np.testing.assert_allclose(table["probability"], [0.5, 0.5, 1, np.nan], atol=1e-6)
