"""The benchmarks' bookkeeping. Nothing here depends on a time."""

import numpy as np
import pytest

from benchmarks.__main__ import Entry, summary
from benchmarks.measure import Side, Workload, measure


def test_no_size_is_a_power_of_two():
    found = [Entry(None, (4, 20)).sizes(seed) for seed in range(300)]
    assert {(sizes["small"], sizes["large"]) for sizes in found} == {(5, 20)}
    assert {sizes["drawn"] for sizes in found} == set(range(5, 21)) - {8, 16}


def test_the_worst_size_is_judged_against_its_quickest_rival():
    def result(first_call, **ratios):
        sides = {"cia_jax": 1, "cia_jax under vmap": 0.1} | ratios
        rows = [{"side": s, "ratio": r, "first_call_seconds": first_call} for s, r in sides.items()]
        return {"sides": rows}

    rows = summary({"small": result(1, a=9, b=2), "large": result(5, a=3, b=4)})
    assert rows["worst"] == {"ratio": 2, "first_call_seconds": 5}


@pytest.mark.parametrize("wrong", [[-np.inf, 2], [0, 1], [-np.inf, np.nan]])
def test_sides_must_agree_where_some_values_are_infinite(wrong):
    ours = Side("cia_jax", lambda: np.array([-np.inf, 1]))
    assert measure(Workload([ours, ours]), rounds=0)["sides"][1]["difference"] == 0
    with pytest.raises(AssertionError, match="theirs differs"):
        measure(Workload([ours, Side("theirs", lambda: np.array(wrong))]), rounds=0)
