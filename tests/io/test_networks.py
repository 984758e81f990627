import chex
import jax
import networkx as nx
import numpy as np
import pytest

import cia_jax as cia

NET = """\
<NUMBER OF NODES> 4
<FIRST THRU NODE> 2
<NUMBER OF LINKS> 5
<END OF METADATA>

~ init_node term_node capacity length free_flow_time ;
\t2\t1\t100\t1\t1\t;
\t1\t4\t100\t1\t1\t;
\t2\t3\t100\t2\t4.5\t;
\t3\t4\t100\t2\t3\t;
\t3\t4\t100\t9\t2\t;
"""


def test_links_become_actions_named_after_their_ends(save):
    save("Node X Y ;\n4 7 8 ;\n1 1 2 ;\n2 3 4 ;\n3 5 6 ;\n", "town_node.tntp")
    model = cia.read_tntp(save(NET, "town_net.tntp"), cost="length")
    assert list(model.states) == [1, 2, 3, 4]
    assert list(model.actions[model.slots[2]]) == [4, "4 #2"]
    assert model.mdp.reward[2].tolist() == [-2, -9]
    assert model.stack(["free_flow_time", "link_constant"])[2].tolist() == [[3, 1], [2, 1]]
    assert model.layout.position.tolist() == [[1, 2], [3, 4], [5, 6], [7, 8]]


def test_routes_end_in_a_zone_but_never_pass_through_one(save):
    model = cia.read_tntp(save(NET, "town.tntp")).with_tasks([4, 1])
    value = cia.solve(model.mdp, temperature=0, horizon=4).value[:, 0]
    np.testing.assert_allclose(value, [[-1, -6.5, -2, 0], [0, -1, -np.inf, -np.inf]], atol=1e-6)


def test_a_free_cycle_with_no_route_to_the_goal_is_no_place_to_rest(save):
    links = "1 2 9 1 1\n2 3 9 1 0\n3 2 9 1 0\n1 4 9 1 5\n"
    plan = cia.solve(cia.read_tntp(save(links, "free.tntp"), goal=4).mdp, temperature=0, discount=1)
    np.testing.assert_allclose(plan.value, [-5, -np.inf, -np.inf, 0], rtol=1e-6)


def test_chicago_has_dijkstras_costs_and_every_trip_arrives(data):
    model = cia.read_tntp(data / "networks/ChicagoSketch_net.tntp", goal=100)
    network, graph = model.layout, nx.DiGraph()
    time = model.features["free_flow_time"][network.tail, network.action]
    graph.add_weighted_edges_from(zip(network.tail, network.head, time, strict=True))
    costs = nx.shortest_path_length(graph, target=model.state(100), weight="weight")
    plan = cia.solve(model.mdp, temperature=0, discount=1)
    np.testing.assert_allclose(-plan.value, [costs[i] for i in range(len(costs))], rtol=1e-6)
    assert plan.value[model.state(1)] == pytest.approx(-42.78)
    episodes = cia.rollout(jax.random.key(0), plan, episodes=200)
    assert episodes.ended.all()
    np.testing.assert_allclose(episodes.total_return, plan.value[episodes.state[:, 0]], rtol=1e-5)


def test_a_network_saved_on_windows(save):
    saved = save("\ufeffTown\r\n" + NET.replace("\n", "\r\n").replace("\t;", ";"), "saved.tntp")
    chex.assert_trees_all_equal(cia.read_tntp(saved).mdp, cia.read_tntp(save(NET, "a.tntp")).mdp)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("4.5", "4,5", "row 9, column 'free_flow_time': '4,5' is not a number"),
        ("\t4.5", "", "row 9: 4 cells, not 5"),
        ("\t2\t3", "\t2.5\t3", "row 9, column 'init_node': '2.5' is not a node's number"),
        ("LINKS> 5", "LINKS> 6", "5 links, but <NUMBER OF LINKS> is 6"),
        (NET, "", "has no links"),
    ],
)
def test_errors_give_the_file_row_and_column(save, old, new, message):
    with pytest.raises(ValueError, match=rf"town\.tntp.*{message}"):
        cia.read_tntp(save(NET.replace(old, new), "town.tntp"))


def test_sioux_falls_has_no_finite_solution_when_links_are_cheap(data):
    model = cia.read_tntp(data / "networks/SiouxFalls_net.tntp", goal=20, cost=None)
    with pytest.raises(cia.ConvergenceError, match="no finite solution"):
        cia.solve(model.weighted({"link_constant": -0.5}), discount=1)
    plan = cia.solve(model.weighted({"free_flow_time": -1}), temperature=0.0, discount=1)
    assert plan.value[model.state(1)] == pytest.approx(-22)


@pytest.mark.parametrize("kind", [nx.Graph, nx.MultiDiGraph])
def test_networkx_agrees_with_dijkstra(kind):
    graph = kind(nx.grid_2d_graph(3, 4))
    rng = np.random.default_rng(0)
    for *_, attributes in graph.edges(data=True):
        attributes.update(weight=rng.uniform(1, 5), name="road")
    model = cia.from_networkx(graph, goal=(2, 3))
    lengths = nx.shortest_path_length(graph, target=(2, 3), weight="weight")
    value = cia.solve(model.mdp, temperature=0, horizon=12).value[0]
    np.testing.assert_allclose(-value, [lengths[node] for node in model.states], rtol=1e-5)
    assert list(model.features) == ["link_constant", "weight"]


def test_networkx_costs_are_all_given_or_all_1():
    graph = nx.DiGraph([("a", "b"), ("b", "c")])
    assert cia.from_networkx(graph).mdp.reward[:2].tolist() == [[-1], [-1]]
    graph["a"]["b"]["weight"] = 2
    with pytest.raises(ValueError, match="edge 'b' to 'c': 'weight' is None"):
        cia.from_networkx(graph)
