"""Each command against a user's script, from a process's start to the table that it writes."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from . import script
from .measure import Side, Workload, mean_and_error
from .problems import batch_size, grid


def write_model(path, n_states):
    next_state, probability, reward = grid(n_states)[1]
    state, action, _ = np.indices(next_state.shape).reshape(3, -1)
    features = np.random.default_rng(1).normal(size=(len(script.FEATURES), *reward.shape)).round(3)
    columns = {"state": state, "action": action, "next_state": next_state.ravel()}
    columns |= {"probability": probability.ravel(), "reward": np.asarray(reward)[state, action]}
    columns |= dict(zip(script.FEATURES, features[:, state, action], strict=True))
    pd.DataFrame(columns).to_csv(path, index=False)


def process(name, arguments, out, order, columns):
    # An empty cache of its own makes the first call a true first, and leaves the user's alone.
    environment = os.environ | {"XDG_CACHE_HOME": str(out.with_suffix(".cache"))}

    def run():
        done = subprocess.run(map(str, arguments), env=environment, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{name} failed: {done.stderr}")

    def read(_):
        table = pd.read_csv(out).sort_values(order)
        return [table[column].to_numpy() for column in columns]

    return Side(name, run, read=read)


def command(name, n_states):
    folder = Path(tempfile.mkdtemp())
    model, choices, ours, theirs = (folder / f"{x}.csv" for x in ("model", "choices", "a", "b"))
    write_model(model, n_states)
    horizon, count = f"--horizon={script.HORIZON}", batch_size(n_states)
    options, extra, order, columns = {
        "solve": (
            [f"--discount={script.DISCOUNT}"],
            [],
            ["state", "action"],
            ["value", "q", "probability"],
        ),
        "sweep": (
            [horizon, f"--temperatures=0.01:10:{count}"],
            [count],
            "temperature",
            ["expected_return", "entropy"],
        ),
        "simulate": (
            [horizon, f"--episodes={script.EPISODES}"],
            [],
            ["episode", "step"],
            ["reward"],
        ),
        "fit": (
            [choices, horizon, f"--features={','.join(script.FEATURES)}"],
            [choices],
            "parameter",
            ["estimate", "standard_error"],
        ),
    }[name]
    if name == "fit":
        arrays, features = script.read_model(model)
        truth = arrays._replace(reward=arrays.reward + features @ [1.0, -0.5])
        pd.DataFrame(script.simulate(truth, None)).to_csv(choices, index=False)

    def mean_return(found):
        return mean_and_error(found[0].reshape(-1, script.HORIZON).sum(-1))

    program = shutil.which("cia-jax", path=sysconfig.get_path("scripts")) or "cia-jax"
    ours_typed = [program, name, model, *options, "--out", ours]
    theirs_typed = [sys.executable, "-m", script.__name__, name, theirs, model, *extra]
    return Workload(
        [
            process("cia_jax", ours_typed, ours, order, columns),
            process("a script in pandas and plain JAX", theirs_typed, theirs, order, columns),
        ],
        rtol=1e-3,
        statistic=mean_return if name == "simulate" else None,
        clean_up=lambda: shutil.rmtree(folder),
    )
