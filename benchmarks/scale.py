"""Time and peak memory of large problems, each in a process of its own.

python -m benchmarks.scale            # all of them; the largest needs about 11 GB
python -m benchmarks.scale hub-1 hub-10
"""

import os
import resource
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import jax
import numpy as np

import cia_jax as cia

from . import routes

SIXTEEN = np.geomspace(0.01, 10, 16, dtype=np.float32)


def grid(side):
    mdp = cia.examples.random_grid(side, side)
    return lambda: cia.solve(mdp, discount=0.95).value


def hub(size):
    """One state leads to all the others, and each of them leads back."""
    state, next_state = np.r_[np.zeros(size, int), 1:size], np.r_[:size, np.zeros(size - 1, int)]
    reward = np.random.default_rng(0).normal(size=(size, 1))
    mdp = cia.MDP.from_edges(
        state, 0 * state, next_state, np.where(state == 0, 1 / size, 1), reward
    )
    return lambda: cia.occupancy(cia.solve(mdp, temperature=SIXTEEN, horizon=20)).state


def wide(size):
    mdp = cia.examples.random_mdp(64, size, n_outcomes=size)
    return lambda: cia.solve(mdp, temperature=SIXTEEN, horizon=5).value


def berlin():
    model = cia.read_map(Path(os.environ["CIA_JAX_DATA"]) / "maps" / "Berlin_0_1024.map")
    mdp = model.with_goal(model.states[len(model.states) // 2]).mdp
    return lambda: cia.sweep(mdp, SIXTEEN, discount=0.99).expected_return


def long_gradient():
    mdp = cia.examples.random_grid()

    def total(reward):
        return cia.start_value(
            mdp.replace(reward=reward), temperature=SIXTEEN, horizon=10_000
        ).sum()

    return partial(jax.jit(jax.grad(total)), mdp.reward)


def many_temperatures(count):
    mdp, temperatures = cia.examples.random_grid(), np.geomspace(0.01, 10, count)
    return lambda: cia.sweep(mdp, temperatures, horizon=50).expected_return


def all_articles():
    batch, names, demos = routes.articles()
    return lambda: (
        cia.fit_reward(batch.mdp, batch.stack(names), demos, discount=1, progress=True).params
    )


def near_the_goal():
    """With a fourth feature that depends on the goal: whether the next article links to it."""
    batch, names, demos = routes.articles(16)
    (state, action, head), features = batch.mdp.outcomes(), np.zeros((16, *batch.slots.shape, 4))
    features[..., :3] = batch.stack(names)
    for own, goal in zip(features, np.asarray(batch.mdp.terminal), strict=True):
        own[state, action, 3] = np.bincount(state, goal[head], len(goal))[head]
    return lambda: cia.fit_reward(batch.mdp, features, demos, discount=1).params


def in_float64(build):
    jax.config.update("jax_enable_x64", True)
    return build()


WITH_DATA = {
    "berlin": berlin,
    "all-goals": partial(in_float64, all_articles),
    "goal-features": partial(in_float64, near_the_goal),
}
CASES = {
    **{f"grid-{n}": partial(grid, side) for n, side in ((1, 400), (10, 1265), (100, 4000))},
    **{f"hub-{n}": partial(hub, 10_000 * n) for n in (1, 10, 100)},
    **{f"wide-{n}": partial(wide, n) for n in (10, 100, 300)},
    **{f"temperatures-{n}": partial(many_temperatures, n) for n in (64, 640)},
    "long-gradient": long_gradient,
    **WITH_DATA,
}


def run(name):
    work, compiling = CASES[name](), []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, seconds, **_: compiling.append(seconds * ("backend_compile" in event))
    )
    start = time.perf_counter()
    result = np.asarray(work())
    seconds = time.perf_counter() - start - sum(compiling)
    assert np.isfinite(result).all()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    print(
        f"{name:18}{seconds:8.2f} s   compile {sum(compiling):5.2f} s   peak {peak / 1e9:6.2f} GB"
    )


if __name__ == "__main__":
    names = sys.argv[1:] or [n for n in CASES if n not in WITH_DATA or "CIA_JAX_DATA" in os.environ]
    if len(names) == 1:
        run(names[0])
    else:
        for name in names:
            subprocess.run([sys.executable, "-m", "benchmarks.scale", name], check=True)
