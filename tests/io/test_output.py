import csv
import json

import numpy as np
import pandas as pd
import pytest

import cia_jax as cia
from cia_jax.io.output import replacing

LABELS = ["=1+1", "+SUM(A1)", "-x", "@me", "'=kept", "-1", "007", "NA", "Zürich", 'a,"b"', "c\rd"]
RING = pd.DataFrame({"state": LABELS, "action": "=go", "next_state": np.roll(LABELS, -1)})


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".json"])
def test_labels_read_back_unchanged(tmp_path, suffix):
    cia.write_table(RING, path := tmp_path / f"ring{suffix}")
    model = cia.read_transitions(path)
    assert list(model.states) == LABELS
    assert list(model.actions) == ["=go"]


def test_a_spreadsheet_finds_no_formula_and_knows_the_encoding(tmp_path):
    cia.write_table(RING.assign(**{"=cost": -1.5}), path := tmp_path / "ring.csv")
    assert path.read_bytes().startswith(b"\xef\xbb\xbf")
    with path.open(encoding="utf-8-sig", newline="") as file:
        cells = {cell for row in csv.reader(file) for cell in row}
    assert {cell for cell in cells if cell[0] in "=+-@"} == {"-1", "-1.5"}


def test_a_decimal_between_tabs_cannot_be_taken_for_thousands(tmp_path):
    frame = pd.DataFrame({"state": [1.125], "action": "go", "next_state": 1.125, "reward": -1.125})
    cia.write_table(frame, path := tmp_path / "loop.tsv")
    model = cia.read_transitions(path)
    assert (list(model.states), model.mdp.reward.item()) == (["1.125"], -1.125)
    cia.write_table(pd.DataFrame({"x": np.float32([0.1, np.nan]), "y": [1, -np.inf]}), path)
    assert path.read_text() == "x\ty\n0.1\t1.0\n\t-inf\n"


def test_json_is_strict(tmp_path):
    cia.write_table(pd.DataFrame({"x": [1.5, np.nan, -np.inf]}), path := tmp_path / "x.json")
    assert json.loads(path.read_text()) == [{"x": 1.5}, {"x": None}, {"x": "-inf"}]


def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(tmp_path):
    (path := tmp_path / "out.csv").write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as scratch:
        scratch.write_text("half")
        raise KeyboardInterrupt
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_a_link_and_its_targets_permissions_are_kept(tmp_path):
    (target := tmp_path / "private.csv").touch(0o600)
    (link := tmp_path / "link.csv").symlink_to(target)
    cia.write_table(pd.DataFrame({"x": [1]}), link)
    assert link.is_symlink()
    assert target.read_text() == "x\n1\n"
    assert target.stat().st_mode & 0o777 == 0o600
