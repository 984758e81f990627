"""Fits to real data, in float64 and with standard errors. They need CIA_JAX_DATA."""

import os
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.optimize
import scipy.sparse
import scipy.sparse.linalg

from docs.scripts import borlange, rust_bus

from .measure import Side, Workload


def with_errors(fit):
    return np.stack([fit.params, fit.standard_errors()])


def bus_fit():
    path = Path(os.environ["CIA_JAX_DATA"]) / "rust_bus.csv"
    shares, demos = rust_bus.load(path)
    sides = [Side("cia_jax", lambda: with_errors(rust_bus.estimate(shares, demos[:])))]
    if find_spec("econirl"):
        from econirl.datasets import rust_bus_reward_spec
        from econirl.estimators import NFXP

        rows, state = pd.read_csv(path).query("group == 4 and period > 0"), np.arange(90)
        keep = np.zeros((90, 90))
        np.add.at(keep, (state[:, None], np.minimum(state[:, None] + range(3), 89)), shares)

        def theirs():
            model = NFXP(discount=0.9999, utility=rust_bus_reward_spec(90), se_method="asymptotic")
            model.fit(rows, state="state", action="decision", id="bus_id", transitions=keep)
            found = model.params_, model.se_
            return np.array([[x["replacement_cost"], 1000 * x["operating_cost"]] for x in found])

        sides.append(Side("econirl", theirs))
    return Workload(sides, rtol=2e-3)


def route_fit():
    folder = Path(os.environ["CIA_JAX_DATA"]) / "borlange"
    problem = borlange.load(folder)
    turns = pd.read_csv(folder / "turns.csv")
    return Workload(
        [
            Side("cia_jax", lambda: with_errors(borlange.estimate(*problem))),
            Side("SciPy, sparse LU", lambda: by_sparse_lu(turns, *problem[1:])),
        ],
        rtol=5e-4,
    )


def by_sparse_lu(turns, features, terminal_value, demos):
    """Recursive logit as it is usually coded: one sparse LU a likelihood, differenced by SciPy."""
    columns, links = turns[borlange.FEATURES].to_numpy(), (turns["from_link"], turns["to_link"])
    size, first = len(features), demos.step == 0
    stops, observed = np.exp(terminal_value).T, features[demos.state, demos.action].sum(0)

    def loss(weights):
        matrix = scipy.sparse.csc_array((np.exp(columns @ weights), links), shape=(size, size))
        z = scipy.sparse.linalg.splu(scipy.sparse.eye_array(size, format="csc") - matrix).solve(
            stops
        )
        z = z[demos.state[first], demos.task[first]]
        return (np.log(z).sum() - observed @ weights) / len(z) if (z > 0).all() else 1e3

    weights = scipy.optimize.minimize(
        loss, np.full(4, -1.5), method="BFGS", options={"gtol": 1e-6}
    ).x
    steps, hessian = 1e-3 * np.eye(4), np.zeros((4, 4))
    centre, up, down = (
        loss(weights),
        [loss(weights + s) for s in steps],
        [loss(weights - s) for s in steps],
    )
    for i, j in zip(*np.triu_indices(4), strict=True):
        both = up[i] + down[i] - 2 * centre
        if i != j:
            across = loss(weights + steps[i] + steps[j]) + loss(weights - steps[i] - steps[j])
            both = (across - both - up[j] - down[j]) / 2
        hessian[i, j] = hessian[j, i] = both / 1e-6 * first.sum()
    return np.stack([weights, np.sqrt(np.diag(np.linalg.inv(hessian)))])
