"""Rust's (1987) bus engine replacement: group 4 of Table IX.

    JAX_ENABLE_X64=1 python rust_bus.py rust_bus.csv

The data are the files of OpenSourceEconomics/zurcher-data (MIT), with one row a bus and month.
"""

import sys

import pandas as pd

import cia_jax as cia


def load(path):
    rows = pd.read_csv(path).query("group == 4 and period > 0")
    shares = rows["increment"].value_counts(normalize=True).sort_index().to_numpy()
    return shares, cia.Demonstrations.from_frame(rows, action="decision", episode="bus_id")


def estimate(shares, demos):
    mdp = cia.examples.bus(0, 0, increments=shares)
    features, names = cia.examples.bus_features(), cia.examples.BUS_FEATURES
    return cia.fit_reward(mdp, features, demos, discount=0.9999, names=names)


if __name__ == "__main__":
    fit = estimate(*load(sys.argv[1]))
    print(fit.summary("bhhh"), fit.summary("hessian"), sep="\n\n")
