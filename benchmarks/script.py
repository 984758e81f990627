"""What a user would write in place of each command, for a table with 4 actions of 3 outcomes.

python -m benchmarks.script COMMAND OUT MODEL [CHOICES or the number of temperatures]
"""

import os
import sys
from functools import partial

import jax
import numpy as np
import pandas as pd

from . import plain

HORIZON, DISCOUNT, EPISODES, FEATURES = 60, 0.95, 1000, ["comfort", "cost"]


def read_model(path):
    table = pd.read_csv(path).sort_values(["state", "action"], kind="stable")
    next_state, probability, *gains = (
        table[name].to_numpy().reshape(-1, 4, 3)
        for name in ["next_state", "probability", "reward", *FEATURES]
    )
    reward, *features = ((probability * gain).sum(-1) for gain in gains)
    return plain.Model(next_state, probability, reward), np.stack(features, -1)


def solve(model, _):
    @jax.jit
    def tables(model):
        q, value = plain.backup(
            model, DISCOUNT * plain.discounted_values(model, 1.0, DISCOUNT), 1.0
        )
        return {"value": value.repeat(4), "q": q.ravel(), "probability": jax.nn.softmax(q).ravel()}

    state, action = np.indices(model.reward.shape).reshape(2, -1)
    return {"state": state, "action": action, **tables(model)}


def sweep(model, _, count):
    heat = np.geomspace(0.01, 10, int(count))
    found = jax.jit(jax.vmap(partial(plain.evaluate, horizon=HORIZON), (None, 0)))(model, heat)
    names = "expected_return", "entropy", "believed_return"
    return {"temperature": heat, **dict(zip(names, found, strict=True))}


def simulate(model, _):
    sample = jax.jit(partial(plain.sample, horizon=HORIZON, episodes=EPISODES))
    state, action, reward, _ = jax.device_get(sample(jax.random.key(1), model, 1.0))
    episode, step = np.indices(action.shape)
    columns = {"episode": episode, "step": step, "state": state[:, :-1], "action": action}
    columns |= {"next_state": state[:, 1:], "reward": reward}
    return {name: column.ravel() for name, column in columns.items()}


def fit(model, features, choices):
    def log_likelihood(weights, model, features, *seen):
        reward = model.reward + (features * weights).sum(-1)
        return plain.log_likelihood(model._replace(reward=reward), 1.0, *seen)

    rows = pd.read_csv(choices).sort_values(["episode", "step"])
    seen = [rows[name].to_numpy().reshape(-1, HORIZON) for name in ("state", "action")]
    data = jax.device_put((model, features, *seen))
    estimate, error = plain.estimator(log_likelihood, len(rows))(np.zeros(len(FEATURES)), *data)
    return {"parameter": FEATURES, "estimate": estimate, "standard_error": error}


def main(command, out, path, *rest):
    jax.config.update("jax_enable_x64", command == "fit")
    # At its best, a script that is run twice compiles once.
    jax.config.update("jax_compilation_cache_dir", os.environ.get("XDG_CACHE_HOME"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    job = {"solve": solve, "sweep": sweep, "simulate": simulate, "fit": fit}[command]
    pd.DataFrame(jax.device_get(job(*read_model(path), *rest))).to_csv(out, index=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
