import re
import unicodedata

import chex
import jax
import numpy as np
import pandas as pd
import pytest

import cia_jax as cia

CLEAN = """\
state,action,next_state,probability,reward,terminated,time
Café,walk,NA,0.75,-1.5,0,12
Café,walk,Café,0.25,-1.5,0,8
Café,bus,007,1,-2.25,0,4
NA,walk,007,1,-1,0,7.25
007,walk,Zürich,0.5,1200.5,1,3
007,walk,NA,0.5,-3,0,3
"""
HEADER, BODY = CLEAN.split("\n", 1)
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def assert_same(model, expected):
    assert list(model.states) == list(expected.states)
    assert list(model.actions) == list(expected.actions)
    chex.assert_trees_all_equal(model.mdp, expected.mdp)
    chex.assert_trees_all_equal(list(model.features.values()), list(expected.features.values()))


def test_labels_features_and_ends(save):
    model = cia.read_transitions(save(CLEAN))
    assert list(model.states) == ["Café", "NA", "007", "Zürich"]
    assert list(model.actions) == ["walk", "bus"]
    assert model.slots.tolist() == [[0, 1], [0, -1], [0, -1], [-1, -1]]
    assert model.mdp.probability.tolist() == [0.75, 0.25, 1, 1, 0.5, 0.5]
    assert model.mdp.outcome_reward.tolist() == [-1.5, -1.5, -2.25, -1, 1200.5, -3]
    assert model.mdp.terminated.tolist() == [0, 0, 0, 0, 1, 0]
    assert model.mdp.terminal.tolist() == [0, 0, 0, 1]
    assert model.stack([" Time"])[..., 0].tolist() == [[11, 4], [7.25, 0], [3, 0], [0, 0]]


SAVED = {
    "semicolons and decimal commas": GERMAN,
    "tabs": CLEAN.replace(",", "\t"),
    "tabs and decimal commas": GERMAN.replace(";", "\t"),
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "header case and spaces": " State ,ACTION,Next State,Probability,Reward,Terminated,time\n"
    + BODY,
    "blank rows": "\n\n" + CLEAN.replace("\n", "\n\n,,,,,,\n  \n"),
    "title": 'Commuting, 2024\n"state of\nplay";;\n\n' + CLEAN,
    "Excel's separator line": "sep=;\n" + GERMAN,
    "spaces after commas": CLEAN.replace(",", ", "),
    "all quoted": re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN),
    "trailing commas": CLEAN.replace("\n", ",,\n"),
    "an unnamed index": "," + CLEAN.replace("\n", "\n9,")[:-2],
    "repeated header": CLEAN.replace("NA,walk", HEADER + "\nNA,walk"),
    "decomposed accent": CLEAN.replace("Café", unicodedata.normalize("NFD", "Café"), 1),
    "percentages": CLEAN.replace("0.75", "75%"),
    "typeset minus": CLEAN.replace("-", "−"),
    "words for flags": CLEAN.replace(",1,3", ",TRUE,3").replace(",0,", ",,"),
    "thousands commas": CLEAN.replace("1200.5", '"1,200.5"'),
    "thousands points": GERMAN.replace("1200,5", "1.200,5"),
    "thousands spaces": GERMAN.replace("1200,5", "1\xa0200,5"),
}


@pytest.mark.parametrize("text", SAVED.values(), ids=SAVED)
def test_files_as_people_save_them(save, text):
    assert_same(cia.read_transitions(save(text, "saved.csv")), cia.read_transitions(save(CLEAN)))


def test_frames_and_json_match_the_file(save, tmp_path):
    path = save(CLEAN)
    frame = pd.read_csv(path, keep_default_na=False)
    assert_same(cia.read_transitions(frame), cia.read_transitions(path))
    frame.loc[0, "state"] = unicodedata.normalize("NFD", " Café ")
    frame.to_json(tmp_path / "table.json", orient="records")
    assert_same(cia.read_transitions(tmp_path / "table.json"), cia.read_transitions(path))


def test_a_frames_labels_keep_their_type_and_huge_numbers_are_only_labels():
    frame = pd.DataFrame({"state": [10**12, 2], "action": "go", "next_state": ["2", 1e12]})
    model = cia.read_transitions(frame)
    assert list(model.states) == [2, 10**12]


def test_007_and_7_are_different_states(save):
    model = cia.read_transitions(save("state,action,next_state\n007,go,7\n7,go,007\n"))
    assert list(model.states) == ["007", "7"]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encodings_are_named_and_not_guessed(save, encoding):
    path = save(CLEAN, "other.csv", encoding)
    with pytest.raises(ValueError, match=f"not utf-8 text.*{encoding}"):
        cia.read_transitions(path)
    assert_same(cia.read_transitions(path, encoding=encoding), cia.read_transitions(save(CLEAN)))


@pytest.mark.parametrize(
    ("cell", "decimal", "value"),
    [("1.250", ".", 1.25), ("1.250", ",", 1250), ("1,250", ".", 1250), ("1,250", ",", 1.25)],
)
@pytest.mark.parametrize("delimiter", ";\t|")
def test_an_ambiguous_number_needs_the_decimal_mark(save, cell, decimal, value, delimiter):
    path = save(f"state;action;next_state;reward\na;go;a;{cell}\n".replace(";", delimiter))
    with pytest.raises(ValueError, match=r"row 2, column 'reward'.*decimal or thousands"):
        cia.read_transitions(path)
    assert cia.read_transitions(path, decimal=decimal).mdp.reward.item() == value


def test_one_plain_decimal_settles_the_others(save):
    path = save("state|action|next_state|reward\na|x|a|0.125\na|y|a|1.250\n")
    assert cia.read_transitions(path).mdp.reward.tolist() == [[0.125, 1.25]]


@pytest.mark.parametrize(
    ("rows", "column"), [('a,"x,a,\na,y,a,\na,"z,a,\n', "action"), ('a,x,a,"1\na,y,a,"b\n', "note")]
)
def test_rows_between_stray_quotation_marks_are_pointed_out(save, rows, column):
    with pytest.warns(UserWarning, match=f"row 2, column '{column}'.*stray quotation marks"):
        cia.read_transitions(save("state,action,next_state,note\n" + rows))


def test_other_column_names(save):
    path = save(CLEAN.replace("state,action,next_state", "From,Mode,To"), "other.csv")
    columns = {"state": "from", "action": "Mode", "next_state": "To"}
    assert_same(cia.read_transitions(path, columns=columns), cia.read_transitions(save(CLEAN)))
    assert cia.read_transitions(save(CLEAN), columns={"reward": None}).mdp.outcome_reward is None
    with pytest.raises(ValueError, match="'origin' is not one of 'state'"):
        cia.read_transitions(path, columns={"origin": "From"})


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0.25", "n/a", "row 5, column 'probability': 'n/a' is not a number"),
        ("0.25", "", "row 5, column 'probability': '' is not a number"),
        ("0.25", "-0.25", "row 5, column 'probability': '-0.25' is not between"),
        ("0.25", "0.35", "row 4, column 'probability'.*'walk' in state 'Café' sum to 1.1,"),
        ("-2.25", "NaN", "row 6, column 'reward': 'NaN' is not a number"),
        ("-2.25", "inf", "row 6, column 'reward': 'inf' is infinite"),
        ("-2.25", "2_5", "row 6, column 'reward': '2_5' is not a number"),
        ("-2.25", '"-2,250"', "row 6, column 'reward'.*decimal or thousands"),
        ("-2.25", "-2,25", "row 6: more cells than the header; give every column a name"),
        ("NA,walk", ",walk", "row 7, column 'state': '' is empty"),
        ("NA,walk", '"NA,walk', "row 7: a quotation mark is never closed"),
        (",1,3", ",maybe,3", "row 8, column 'terminated': 'maybe' is neither"),
        ("next_state", "to", "row 3: no column 'next_state' among 'state', 'action', 'to'"),
        ("time", "Reward", "two columns are named 'Reward'"),
        ("probability", "share", "row 4, column 'action'.*no probability column"),
        (BODY, "", "has a header but no rows"),
    ],
)
def test_errors_give_the_file_row_and_column(save, old, new, message):
    with pytest.raises(ValueError, match=rf"table\.csv.*{message}"):
        cia.read_transitions(save("A title\n\n" + CLEAN.replace(old, new)))


@pytest.mark.parametrize(("row", "message"), [("a,go,a,0,5", "more cells"), ("a,go", "is empty")])
def test_a_ragged_row_far_down_is_found(save, row, message):
    rows = "".join(f"a,{i},a,1\n" for i in range(500))
    with pytest.raises(ValueError, match=f"row 502.*{message}"):
        cia.read_transitions(save(f"state,action,next_state,reward\n{rows}{row}\n"))


def test_a_column_of_notes_is_an_error_only_as_a_feature(save):
    model = cia.read_transitions(save(CLEAN.replace("\n", ",note\n")))
    with pytest.raises(ValueError, match="row 2, column 'note': 'note' is not a number"):
        model.stack(["note"])


def test_a_feature_with_one_bad_cell_is_not_dropped_silently(save):
    with pytest.warns(UserWarning, match="row 5, column 'time': 'slow' is not a number"):
        assert not cia.read_transitions(save(CLEAN.replace("7.25", "slow"))).features


@pytest.mark.parametrize(
    ("role", "name"),
    [
        ("reward", "Rewards"),
        ("terminated", "terminal"),
        ("terminated", "Done"),
        ("probability", "p"),
    ],
)
def test_a_misspelt_column_is_pointed_out(save, role, name):
    text = f"state,action,next_state,{name}\na,go,a,1\n"
    with pytest.warns(UserWarning, match=f"'{name}' is not read as '{role}'"):
        cia.read_transitions(save(text))


def test_a_state_with_no_rows_is_a_dead_end_unless_it_is_the_goal(save):
    path = save("state,action,next_state\nhome,go,work\n")
    with pytest.warns(UserWarning, match="row 2.*no row starts from 'work'"):
        assert not cia.read_transitions(path).mdp.terminal.any()
    assert cia.read_transitions(path, goal="work").mdp.terminal.tolist() == [0, 1]


def test_actions_named_after_their_destinations_need_no_square_table():
    here = np.repeat(np.arange(1000), 2)
    there = (here + np.tile([1, -1], 1000)) % 1000
    model = cia.read_transitions(
        pd.DataFrame({"state": here, "action": there, "next_state": there})
    )
    assert model.mdp.n_actions == 2
    assert model.actions[model.slots[0]].tolist() == [1, 999]


def test_a_feature_of_outcomes_is_not_averaged_when_weighted(save):
    model = cia.read_transitions(save(CLEAN))
    expected = [-13.5, -9.5, -6.25, -8.25, 1197.5, -6]
    assert model.weighted({"time": -1}).outcome_reward.tolist() == expected
    assert jax.jit(lambda w: model.weighted({"time": w}).outcome_reward)(-1.0).tolist() == expected


@pytest.mark.parametrize("name", ["forward", "toward", "rearward", "award"])
def test_another_word_is_not_taken_for_a_misspelt_column(save, name):
    assert (
        name in cia.read_transitions(save(f"state,action,next_state,{name}\na,go,a,1\n")).features
    )


def ending_in(known, ends):
    """A table in which the `known` states have rows, and each of the `ends` is entered once."""
    return pd.DataFrame(
        {
            "state": [*known, *[known[0]] * len(ends)],
            "action": range(len(known) + len(ends)),
            "next_state": [*known, *ends],
            "terminated": [0] * len(known) + [1] * len(ends),
        }
    )


@pytest.mark.parametrize(
    "slip",
    ["Main Café 2", "main cafe 2", "main_café 2", "main caf 2", "mian café 2", "maim café 2"],
)
@pytest.mark.parametrize(("terminated", "kind"), [(1, "an end"), (0, "a dead end")])
def test_a_misspelt_next_state_is_pointed_out(save, slip, terminated, kind):
    rows = f"main café 2,go,home,0\nhome,go,{slip},{terminated}\n"
    path = save("state,action,next_state,terminated\n" + rows)
    message = rf"table\.csv, row 3, column 'next_state': '{slip}' is not 'main café 2' but {kind}"
    with pytest.warns(UserWarning, match=message):
        cia.read_transitions(path)
    cia.read_transitions(path, goal=slip)


def test_of_two_ends_the_rarer_is_the_slip():
    with pytest.warns(UserWarning, match="row 1, .*'ofice' is not 'office'"):
        cia.read_transitions(ending_in(["home"], ["ofice", "office", "office"]))


@pytest.mark.parametrize(
    ("known", "ends"),
    [
        (["s10"], ["s11", "s1", "s100", "t10"]),
        (["x3y4", "x1y23"], ["x3y5", "x4y3", "x12y3", "x-3y4"]),
        (["(1, 12)", "1", "1.5"], ["(11, 2)", "-1", "15"]),
        (["room a", "exitA", "stage II"], ["room b", "exitB", "stage III"]),
        (["cold", "win"], ["sold", "won"]),
        (["rooma", "roomb"], ["roomc"]),
    ],
)
def test_labels_in_a_series_are_not_slips(known, ends):
    cia.read_transitions(ending_in(known, ends))


def test_one_slip_is_found_among_many_ends():
    known, ends = ([f"place {i}" for i in range(first, 40_000, 2)] for first in (0, 1))
    table = ending_in(known, [*ends, "plcae 500"])
    table["state"], table["action"] = [*known, *known, known[0]], [0] * 20_000 + [1] * 20_000 + [2]
    with pytest.warns(UserWarning, match="'plcae 500' is not 'place 500'.*is meant$"):
        cia.read_transitions(table)


def test_a_list_of_links_needs_no_actions(save):
    path = save("From,To,minutes\na,b,5\nb,c,1\na,b,3\na,c,9\n")
    model = cia.read_transitions(path, goal="c", columns={"state": "From", "next_state": "To"})
    assert model.actions[model.slots[0]].tolist() == ["b", "b #2", "c"]
    plan = cia.solve(model.weighted({"minutes": -1}), temperature=0, horizon=3)
    assert plan.value[0].tolist() == [-4, -1, 0]


@pytest.mark.parametrize(
    "header",
    [
        "state,next_state,probability",
        "state,next_state,prob",
        "state,next_state,Actions",
        "state,next_state,chosen_action",
        "state,next_state,move",
        "state,Verkehrsmittel,next_state",
    ],
)
def test_a_misnamed_action_does_not_make_a_list_of_links(save, header):
    with pytest.raises(ValueError, match=r"table\.csv, row 1: no column 'action' among"):
        cia.read_transitions(save(header + "\n1,1,1\n"))


def test_a_list_of_links_can_be_asked_for(save):
    path = save("state,mode,next_state,probability\na,2,a,1\n")
    model = cia.read_transitions(path, columns={"action": None, "probability": None})
    assert (list(model.actions), list(model.features)) == (["a"], ["mode"])
    with pytest.raises(ValueError, match="probabilities need a column 'action'"):
        cia.read_transitions(path, columns={"action": None})


@pytest.mark.filterwarnings("ignore:.*dead end")
def test_real_lists_of_links(data):
    articles = cia.read_transitions(data / "wikispeedia/links.csv").mdp
    assert (articles.n_outcomes, articles.n_actions) == (119_879, 294)
    columns = {"state": "from_link", "next_state": "to_link"}
    roads = cia.read_transitions(data / "borlange/turns.csv", columns=columns)
    assert (roads.mdp.n_states, roads.mdp.n_outcomes) == (7288, 20_196)
    assert "u_turn" in roads.features
