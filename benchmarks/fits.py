"""Fits to real data, in float64 and with standard errors. They need CIA_JAX_DATA."""

import os
from importlib.util import find_spec
from pathlib import Path

import jax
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


def bus_bootstrap():
    """One fit and 200 replications. It has no rival, and is judged by its time."""
    problem = rust_bus.load(Path(os.environ["CIA_JAX_DATA"]) / "rust_bus.csv")
    key = jax.random.key(0)
    return Workload([Side("cia_jax", lambda: rust_bus.estimate(*problem).bootstrap(key, 200))])


def bus_refits():
    """The same by hand: 200 fits from zeros, each to its own draw of the buses."""
    shares, demos = rust_bus.load(Path(os.environ["CIA_JAX_DATA"]) / "rust_bus.csv")
    buses = [np.flatnonzero(demos.episode == label) for label in np.unique(demos.episode)]
    draws = np.random.default_rng(0).integers(len(buses), size=(200, len(buses)))

    def refit(draw):
        return rust_bus.estimate(shares, demos[np.concatenate([buses[i] for i in draw])]).params

    return Workload([Side("cia_jax", lambda: np.array([*map(refit, draws)]))])


def route_fit():
    folder = Path(os.environ["CIA_JAX_DATA"]) / "borlange"
    problem = borlange.load(folder)
    turns = pd.read_csv(folder / "turns.csv")
    return Workload(
        [
            Side("cia_jax", lambda: with_errors(borlange.estimate(*problem))),
            Side("SciPy, sparse LU", lambda: by_sparse_lu(turns, *problem[1:], adjoint=False)),
            Side("SciPy, with an adjoint", lambda: by_sparse_lu(turns, *problem[1:], adjoint=True)),
        ],
        rtol=5e-4,
    )


def by_sparse_lu(turns, features, terminal_value, demos, adjoint):
    """Recursive logit by one sparse LU a likelihood, with a differenced or a written gradient."""
    columns, links = turns[borlange.FEATURES].to_numpy(), (turns["from_link"], turns["to_link"])
    size, first = len(features), demos.step == 0
    stops, observed = np.exp(terminal_value).T, features[demos.state, demos.action].sum(0)
    starts, identity = (demos.state[first], demos.task[first]), scipy.sparse.eye_array(size)

    def matrix(entries):
        return scipy.sparse.csc_array((entries, links), shape=(size, size))

    def loss(weights, with_gradient):
        gains = np.exp(columns @ weights)
        factors = scipy.sparse.linalg.splu((identity - matrix(gains)).tocsc())
        z = factors.solve(stops)
        if not (z[starts] > 0).all():
            return (1e3, np.zeros(4)) if with_gradient else 1e3
        value = (np.log(z[starts]).sum() - observed @ weights) / first.sum()
        if not with_gradient:
            return value
        back = factors.solve(
            scipy.sparse.coo_array((1 / z[starts], starts), z.shape).toarray(), "T"
        )
        expected = [np.vdot(back, matrix(gains * column) @ z) for column in columns.T]
        return value, (expected - observed) / first.sum()

    weights = scipy.optimize.minimize(
        loss, np.full(4, -1.5), (adjoint,), "BFGS", adjoint, options={"gtol": 1e-6}
    ).x
    # Both take the Hessian from the written gradient, which needs the fewest factorisations.
    hessian = scipy.optimize.approx_fprime(weights, lambda w: loss(w, True)[1], 1e-6) * first.sum()
    return np.stack([weights, np.sqrt(np.diag(np.linalg.inv(hessian)))])
