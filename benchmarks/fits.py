"""Fits to real data, in float64 and with standard errors. They need CIA_JAX_DATA."""

import os
from importlib.util import find_spec
from pathlib import Path

import jax
import numpy as np
import pandas as pd

from docs.scripts import rust_bus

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
