"""Route choice in Borlänge, by recursive logit.

    python borlange.py FOLDER

The folder holds turns.csv, destinations.csv and paths.csv, tidied from the GPS trips in
maitien86/RecursiveLogit.Classical.V2. A state is a link, and a destination is a few links, on any
of which a driver may stop or drive on.
"""

import sys

import pandas as pd

import cia_jax as cia

FEATURES = ["travel_time", "left_turn", "link_constant", "u_turn"]


def load(folder):
    turns = {"state": "from_link", "next_state": "to_link"}
    model = cia.read_transitions(f"{folder}/turns.csv", columns=turns)
    trips = {"episode": "trip", "state": "link", "task": "dest"}
    demos, goals = cia.read_paths(f"{folder}/paths.csv", model, columns=trips)
    links = pd.read_csv(f"{folder}/destinations.csv", dtype=str).groupby("dest")["link"].agg(list)
    return model.with_tasks(links[goals], pass_through=True), demos


def estimate(batch, demos, init=None):
    features = batch.stack(FEATURES)
    return cia.fit_reward(batch.mdp, features, demos, init=init, names=FEATURES, discount=1)


if __name__ == "__main__":
    fit = estimate(*load(sys.argv[1]))
    print(fit.summary("hessian"), fit.summary("sandwich"), sep="\n\n")
