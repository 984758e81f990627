import networkx as nx
import numpy as np
import pandas as pd
import pytest

import cia_jax as cia

TABLE = "origin,destination,trips\n1,2,10.5\n1,99,0\n3,1,4\n1,2,2\n"
TRIPS = """\
<NUMBER OF ZONES> 3
<TOTAL OD FLOW> 16.5
<END OF METADATA>

~ A comment
Origin \t1
    2 :  10.5;   99 :  0.0;

Origin 2
Origin 3
1:4;
Origin 1
    2 :  2.0
"""
EXPECTED = pd.DataFrame({"origin": [1, 3, 1], "destination": [2, 1, 2], "trips": [10.5, 4, 2]})


@pytest.fixture(scope="module")
def model():
    return cia.from_networkx(nx.cycle_graph([3, 1, 2]))


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (TABLE, "demand.csv"),
        ("Morning\n" + TABLE.title().replace(",", ";").replace(".", ","), "demand.csv"),
        (EXPECTED.to_json(orient="records"), "demand.json"),
        (TRIPS, "town_trips.tntp"),
        ("\ufeff" + TRIPS.replace("\n", "\r\n"), "town_trips.txt"),
        (TRIPS.replace(":", ","), "town_trips.tntp"),
        (TRIPS.partition("METADATA>")[2], "town_trips.tntp"),
    ],
)
def test_every_form_gives_the_same_frame(save, model, text, name):
    pd.testing.assert_frame_equal(cia.read_demand(save(text, name), model), EXPECTED)


def test_labels_are_the_models_own():
    grid = cia.from_networkx(nx.grid_2d_graph(2, 2))
    frame = pd.DataFrame({"From": ["(0, 1)"], "destination": [(1, 1)], "trips": [3]})
    demand = cia.read_demand(frame, grid, columns={"origin": "From"})
    assert demand.iloc[0].tolist() == [(0, 1), (1, 1), 3]
    assert demand.trips.dtype == np.float64


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TABLE.replace("3,1", "7,1"), "row 4, column 'origin': '7' is not one of the model's"),
        (TABLE.replace("99,0", "99,1"), "row 3, column 'destination': '99' is not one of"),
        (TABLE.replace(",4", ",-4"), "row 4, column 'trips': '-4' is not a finite count"),
        (TABLE.replace(",4", ",inf"), "row 4, column 'trips': 'inf' is not a finite count"),
        (TABLE.replace(",4", ","), "row 4, column 'trips': '' is not a number"),
        (TABLE.replace("trips", "flow"), "row 1: no column 'trips'"),
        ("origin,destination,trips\n1,2,0\n", "has no trips"),
        (TRIPS.replace("Origin 3", "Origin 7"), "row 10, column 'origin': '7' is not one of"),
        (TRIPS.replace("1:4", "7:4"), "row 11, column 'destination': '7' is not one of"),
        (TRIPS.replace("1:4", "1:four"), "row 11, column 'trips': 'four' is not a number"),
        (TRIPS.replace("1:4", "1 4"), "row 11: expected 'destination : trips;'"),
        (TRIPS.replace("Origin \t1", ""), "row 7: expected 'Origin'"),
        (TRIPS.partition("Origin 1")[0], "row 11: the trips sum to 14.5, but <TOTAL OD FLOW>"),
        (TRIPS.partition("Origin")[0], "has no trips"),
        ("<NUMBER OF LINKS> 1\n<END OF METADATA>\n1 2 9 1 1 ;\n", "is a TNTP network file"),
    ],
)
def test_errors_give_the_file_row_and_column(save, model, text, message):
    with pytest.raises(ValueError, match=rf"demand\.txt.*{message}"):
        cia.read_demand(save(text, "demand.txt"), model)


@pytest.mark.parametrize(
    ("total", "each"), [("100.0", 33.3), ("1.36148e+006", 453825), ("7", 2.4444444444)]
)
def test_a_total_may_be_rounded(save, model, total, each):
    path = save(f"<TOTAL OD FLOW> {total}\nOrigin 1\n" + f"2 : {each};" * 3, "trips.tntp")
    assert cia.read_demand(path, model).trips.tolist() == [each] * 3


@pytest.mark.parametrize(
    ("name", "total"), [("SiouxFalls", 360_600), ("ChicagoSketch", 1260907.44)]
)
def test_real_trips_are_whole_or_refused(data, save, name, total):
    model = cia.read_tntp(data / f"networks/{name}_net.tntp")
    path = data / f"networks/{name}_trips.tntp"
    demand = cia.read_demand(path, model)
    assert demand.trips.sum() == pytest.approx(total)
    assert demand.origin.dtype == np.int64
    with pytest.raises(ValueError, match="cut short"):
        cia.read_demand(save(path.read_text().rpartition("Origin")[0], "cut.tntp"), model)
