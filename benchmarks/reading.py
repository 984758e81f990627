"""Time the table readers at growing sizes, to show that reading is linear in the rows.

python benchmarks/reading.py                  # 1 and 10 million rows
python benchmarks/reading.py 10000 100000
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import cia_jax as cia

ACTIONS = np.array(["north", "east", "south", "west", "wait"], dtype=object)
CHANCES = (0.75, 0.25)
ROWS_PER_STATE = len(ACTIONS) * len(CHANCES)


def write_tables(folder, n_states):
    """Both tables have ten rows for each state, so the number of labels grows with the rows."""
    rng, rows = np.random.default_rng(0), n_states * ROWS_PER_STATE
    labels = np.array([f"place {i}" for i in range(n_states)], dtype=object)
    transitions = {
        "state": labels.repeat(ROWS_PER_STATE),
        "action": np.tile(ACTIONS.repeat(len(CHANCES)), n_states),
        "next_state": rng.choice(labels, rows),
        "probability": np.tile(CHANCES, rows // len(CHANCES)),
        "reward": rng.standard_normal(rows).round(6),
        "time": rng.integers(1, 100, rows),
    }
    choices = {
        "episode": np.arange(rows) // 20,
        "step": np.arange(rows) % 20,
        "state": rng.choice(labels, rows),
        "action": rng.choice(ACTIONS, rows),
    }
    for name, columns in ("transitions", transitions), ("choices", choices):
        pd.DataFrame(columns).to_csv(folder / f"{name}.csv", index=False)


def timed(function, *arguments):
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start


def measure(n_states):
    """The seconds that each reader takes, and that pandas takes only to parse the same file."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_tables(folder, n_states)
        model, transitions = timed(cia.read_transitions, folder / "transitions.csv")
        assert (model.mdp.n_states, model.mdp.n_outcomes) == (n_states, n_states * ROWS_PER_STATE)
        _, choices = timed(cia.read_choices, folder / "choices.csv", model)
        return {
            table: (seconds, timed(pd.read_csv, folder / f"{table}.csv")[1])
            for table, seconds in (("transitions", transitions), ("choices", choices))
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", nargs="*", type=int, default=[10**6, 10**7])
    sizes = [max(rows // ROWS_PER_STATE, 1) for rows in parser.parse_args().rows]
    measure(10)  # Imports are not part of reading.
    print(f"{'table':<12}{'rows':>12}{'seconds':>10}{'µs a row':>10}{'read_csv alone':>16}")
    for n_states in sizes:
        rows = n_states * ROWS_PER_STATE
        for table, (seconds, parsing) in measure(n_states).items():
            each = 1e6 * seconds / rows
            print(f"{table:<12}{rows:>12,}{seconds:>10.2f}{each:>10.2f}{parsing:>16.2f}")


if __name__ == "__main__":
    main()
