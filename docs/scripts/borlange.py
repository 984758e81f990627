"""Route choice in Borlänge, by recursive logit.

    JAX_ENABLE_X64=1 python borlange.py FOLDER

The folder holds turns.csv, destinations.csv and paths.csv, tidied from the GPS trips in
maitien86/RecursiveLogit.Classical.V2.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

import cia_jax as cia

FEATURES = ["travel_time", "left_turn", "link_constant", "u_turn"]


def load(folder):
    """A state is a link. An action is a turn, or the last one: to stop."""
    turns, goals, paths = (
        pd.read_csv(Path(folder) / f"{name}.csv") for name in ("turns", "destinations", "paths")
    )
    turns["action"] = turns.groupby("from_link").cumcount()
    links = np.arange(max(turns["from_link"].max(), turns["to_link"].max()) + 1)
    stop = turns["action"].max() + 1
    mdp = cia.MDP.from_edges(
        state=np.r_[turns["from_link"], links],
        action=np.r_[turns["action"], np.full(len(links), stop)],
        next_state=np.r_[turns["to_link"], links],
        terminated=np.arange(len(turns) + len(links)) >= len(turns),
    )
    features = np.zeros((len(links), stop + 1, len(FEATURES)))
    features[turns["from_link"], turns["action"]] = turns[FEATURES]

    # One task for each destination. Stopping is worth 0 on its links, and is impossible elsewhere.
    terminal_value = np.full((goals["dest"].max() + 1, len(links)), -np.inf)
    terminal_value[goals["dest"], goals["link"]] = 0

    paths["next"] = paths.groupby("trip")["link"].shift(-1)
    choices = paths.merge(
        turns, "left", left_on=["link", "next"], right_on=["from_link", "to_link"]
    )
    choices["action"] = choices["action"].where(choices["next"].notna(), stop)
    demos = cia.Demonstrations.from_frame(choices, state="link", episode="trip", task="dest")
    return mdp, features, terminal_value, demos


def estimate(mdp, features, terminal_value, demos, init=(-1.5,) * 4):
    options = {"discount": 1, "terminal_value": terminal_value}
    return cia.fit_reward(mdp, features, demos, init=init, names=FEATURES, **options)


if __name__ == "__main__":
    fit = estimate(*load(sys.argv[1]))
    print(fit.summary("hessian"), fit.summary("sandwich"), sep="\n\n")
