"""Route choice against SciPy. All but the town need CIA_JAX_DATA.

Both sides of a fit start from the same weights, and end with standard errors. Files are read, and
each side's tables are made, before the clock starts.
"""

import os
import warnings
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import scipy.optimize
import scipy.sparse
import scipy.sparse.linalg

import cia_jax as cia
from docs.scripts import borlange as borlange_script

from .fits import with_errors
from .measure import Side, Workload


def data(name):
    return Path(os.environ["CIA_JAX_DATA"]) / name


def quietly(read, *arguments):
    """Some links of these networks lead nowhere, which the readers point out."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return read(*arguments)


def borlange():
    batch, demos = quietly(borlange_script.load, data("borlange"))
    return fit(batch, borlange_script.FEATURES, demos, [-1.5] * 4, by_sparse_lu)


def shanghai():
    model = quietly(cia.read_transitions, data("shanghai/turns.csv"))
    demos, goals = cia.read_paths(data("shanghai/paths.csv"), model)
    start = [-1, 0, 0, 0, -1, -1, -1, -1]
    return fit(model.with_tasks(goals), list(model.features), demos, start, by_sparse_lu)


def articles(n_goals=None):
    """Wikispeedia, with the paths to its most played goals."""
    links = pd.read_csv(data("wikispeedia/links.csv"))
    for name, column in {"out": "state", "in": "next_state"}.items():
        degree = links["next_state"].map(links[column].value_counts()).fillna(0)
        links[f"log_{name}_degree"] = np.log1p(degree)
    model = quietly(cia.read_transitions, links.assign(link_constant=1.0))
    paths = pd.read_csv(data("wikispeedia/paths.csv"))
    goal = paths.groupby("episode")["state"].transform("last")
    played = goal[~paths["episode"].duplicated()].value_counts().index[:n_goals]
    demos, goals = cia.read_paths(paths[goal.isin(played)], model)
    return model.with_tasks(goals), ["link_constant", "log_out_degree", "log_in_degree"], demos


def wikispeedia(n_goals=16):
    return fit(*articles(n_goals), [-2, -1, 0], by_sweeps)


def fit(batch, names, demos, start, solver):
    mdp, features = batch.mdp, batch.stack(names)

    def ours():
        return with_errors(cia.fit_reward(mdp, features, demos[:], init=start, discount=1))

    state, action, next_state = mdp.outcomes()
    moves, first = action != mdp.stop_action, demos.step == 0
    links, columns = (state[moves], next_state[moves]), features[state, action][moves]
    goals = np.ascontiguousarray(
        np.asarray(mdp.terminal if mdp.exits is None else mdp.exits).T, float
    )
    observed = features[demos.state, demos.action][demos.action >= 0].sum(0)
    starts = demos.state[first], demos.task[first]
    problem = links, columns, goals, starts, observed, mdp.exits is None

    def theirs():
        return recursive_logit(*problem, np.array(start, float), solver)

    return Workload([Side("cia_jax", ours), Side("SciPy", theirs)], rtol=5e-4)


def by_sparse_lu(matrix):
    identity = scipy.sparse.eye_array(matrix.shape[0])
    # With its defaults, SuperLU takes several times as long on a large network.
    settings = {"diag_pivot_thresh": 0, "relax": 1, "options": {"SymmetricMode": True}}
    return scipy.sparse.linalg.splu((identity - matrix).tocsc(), "MMD_AT_PLUS_A", **settings).solve


def by_sweeps(matrix):
    def solve(b, way="N"):
        product, x, change = matrix if way == "N" else matrix.T.tocsr(), b.copy(), b
        for sweep in range(1, 1000):
            change = product @ change
            x += change
            if sweep % 4 == 0 and (abs(change) <= 1e-10 * abs(x)).all():
                return x
            if abs(change).max() > 1e6 * abs(b).max():
                break
        return -x

    return solve


def link_flows(solve, z, starts, trips, arrive):
    """The adjoint of the trips' total log z. If they `arrive`, z is `G[:, d] / G[d, d]`."""
    source = scipy.sparse.coo_array((trips / z[starts], starts), z.shape).toarray()
    total = trips @ np.log(z[starts])
    if arrive is not None:
        ending = np.bincount(starts[1], trips, z.shape[1])
        source[arrive] -= ending / z[arrive]
        total -= ending @ np.log(z[arrive])
    return total, solve(source, "T")


def recursive_logit(links, columns, goals, starts, observed, arrive, start, solver):
    """BFGS on a likelihood that takes one factorisation, with a written gradient."""
    size, trips = len(goals), np.ones(len(starts[0]))
    own = (goals.argmax(0), np.arange(goals.shape[1])) if arrive else None

    def matrix(entries):
        return scipy.sparse.csr_array((entries, links), shape=(size, size))

    def loss(weights):
        gains = np.exp(columns @ weights)
        solve = solver(matrix(gains))
        z = np.ascontiguousarray(solve(goals))
        if not (z[starts] > 0).all():
            return 1e3, np.zeros_like(weights)
        total, back = link_flows(solve, z, starts, trips, own)
        flow = gains * row_products(np.ascontiguousarray(back), z, *links)
        return (total - observed @ weights) / len(trips), (flow @ columns - observed) / len(trips)

    weights = scipy.optimize.minimize(loss, start, jac=True, options={"gtol": 1e-6}).x
    hessian = scipy.optimize.approx_fprime(weights, lambda w: loss(w)[1], 1e-6) * len(trips)
    return np.stack([weights, np.sqrt(np.diag(np.linalg.inv(hessian)))])


def row_products(a, b, tail, head):
    size = max(1, 2**14 // a.shape[1])  # Rows that stay in the cache.
    blocks = (slice(i, i + size) for i in range(0, len(tail), size))
    return np.concatenate([np.vecdot(a.take(tail[i], 0), b.take(head[i], 0)) for i in blocks])


def chicago():
    model = cia.read_tntp(data("networks/ChicagoSketch_net.tntp"), cost=None)
    demand = cia.read_demand(data("networks/ChicagoSketch_trips.tntp"), model)
    return loading(model, demand, {"free_flow_time": -1.0, "link_constant": -1.0})


def town(size):
    """A grid of about so many junctions that lacks a tenth of its streets, and 100 to 200 goals."""
    rng, side = np.random.default_rng(size), round(size**0.5)
    head = cia.Grid.open(side, side + 1).neighbours()
    tail = np.indices(head.shape)[0]
    kept = (head != tail) & ((rng.random(head.shape) > 0.2) | (np.arange(4) % 2 == 0))
    columns = {"km": rng.uniform(0.5, 1.5, kept.sum()), "lights": rng.random(kept.sum()) < 0.3}
    links = pd.DataFrame({"state": tail[kept], "next_state": head[kept], **columns})
    goals = rng.choice(len(head), rng.integers(100, 200), replace=False)
    return cia.read_transitions(links.assign(constant=1)), goals, rng


TOWN_WEIGHTS = {"km": -1.0, "lights": -0.3, "constant": -0.5}


def town_flows(size):
    model, goals, rng = town(size)
    origin = rng.integers(len(model.states), size=50 * len(goals))
    demand = {"origin": origin, "destination": goals.repeat(50), "trips": rng.random(len(origin))}
    return loading(model, pd.DataFrame(demand), TOWN_WEIGHTS)


def town_fit(size):
    model, goals, _ = town(size)
    batch = model.with_tasks(goals)
    plan = cia.solve(batch.weighted(TOWN_WEIGHTS), discount=1)
    trips = cia.rollout(jax.random.key(0), plan, episodes=10, steps=8 * round(size**0.5))
    assert trips.ended.all()
    demos = cia.Demonstrations.from_rollout(trips)
    return fit(batch, list(TOWN_WEIGHTS), demos, [-0.8] * 3, by_sparse_lu)


def loading(model, demand, weights):
    """From a frame of labels to the flow on each link."""
    (tail, action, head), size = model.mdp.outcomes(), len(model.states)
    features, index = model.stack(weights)[tail, action], pd.Index(model.states.astype(int))

    def ours(scale):
        scaled = {name: scale * weight for name, weight in weights.items()}
        return cia.assign(model, demand, scaled).links["flow"].to_numpy()

    def theirs(scale):
        member, goals = pd.factorize(demand["destination"])
        own = index.get_indexer(goals), np.arange(len(goals))
        gains = np.exp(scale * (features @ list(weights.values())))
        solve = by_sparse_lu(scipy.sparse.csr_array((gains, (tail, head)), shape=(size, size)))
        z = np.zeros((size, len(goals)), order="F")
        z[own] = 1
        z, starts = solve(z), (index.get_indexer(demand["origin"]), member)
        _, back = link_flows(solve, z, starts, demand["trips"].to_numpy(), own)
        return gains * row_products(*map(np.ascontiguousarray, (back, z)), tail, head)

    # Two sets of weights, since a repeat of one would find its factors still in memory.
    sides = {"cia_jax": ours, "SciPy": theirs}
    return Workload([Side(name, lambda run=run: [run(1), run(1.1)]) for name, run in sides.items()])
