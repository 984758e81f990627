"""Finite horizons, against plain JAX. On an accelerator the sizes are larger."""

import jax
import numpy as np

import cia_jax as cia

from . import plain
from .floor import ON_CPU, floor
from .measure import Workload, compiled

HORIZON = 50


def temperatures(count):
    return np.geomspace(0.01, 10, count, dtype=np.float32)


def grid(side=122):
    """The model, and its arrays as plain JAX takes them."""
    mdp = cia.examples.random_grid(side, side)
    return mdp, (cia.Grid.open(side, side).successors(0.2)[0], mdp.probability, mdp.reward)


def sweep(backup):
    (mdp, arrays), heat = grid(122 if ON_CPU else 500), temperatures(56 if ON_CPU else 120)

    def ours(mdp, t):
        return cia.solve(mdp, temperature=t, horizon=HORIZON, backup=backup).value

    sides = [
        compiled("cia_jax", ours, mdp, heat),
        compiled("plain JAX", lambda *a: plain.swept(backup, *a, HORIZON), *arrays, heat),
    ]
    if backup == "soft":
        sides.append(compiled("cia_jax under vmap", jax.vmap(ours, (None, 0)), mdp, heat))
    # Each value is written once and read once. A logarithm counts as an exponential.
    size = HORIZON * mdp.n_states * len(heat)
    return Workload(
        sides, floor_seconds=floor(8 * size, 24 * size, (4 if backup == "soft" else 12) * size)
    )


def gradient():
    (mdp, (*arrays, _)), heat = grid(122 if ON_CPU else 250), temperatures(56 if ON_CPU else 120)

    def ours(reward, mdp, t):
        return cia.solve(mdp.replace(reward=reward), temperature=t, horizon=HORIZON).value.sum()

    def theirs(reward, next_state, probability, t):
        return plain.swept("soft", next_state, probability, reward, t, HORIZON).sum()

    sides = [
        compiled("cia_jax", jax.grad(ours), mdp.reward, mdp, heat),
        compiled("plain JAX", jax.grad(theirs), mdp.reward, *arrays, heat),
    ]
    size = HORIZON * mdp.n_states * len(heat)
    table = 4 * size * (HORIZON + 1) // HORIZON
    return Workload(
        sides, rtol=1e-3, floor_seconds=floor(12 * size, 72 * size, 8 * size), table_bytes=table
    )


def dense_exact():
    mdp, heat = cia.examples.random_mdp(500 if ON_CPU else 2000, 8), temperatures(56)

    def ours(mdp, t):
        return cia.solve(mdp, temperature=t, horizon=20, backup="exact").value

    sides = [
        compiled("cia_jax", ours, mdp, heat),
        compiled(
            "plain JAX",
            lambda *a: plain.swept("exact", None, *a, 20),
            mdp.probability,
            mdp.reward,
            heat,
        ),
    ]
    size = 20 * mdp.n_states * len(heat)
    return Workload(sides, floor_seconds=floor(8 * size, 16 * mdp.n_states * size, 9 * size))


def many_models():
    mdp, heat = cia.examples.random_mdp(25, 4, batch=250 if ON_CPU else 8000), temperatures(30)

    def ours(mdp, t):
        return cia.solve(mdp, temperature=t, horizon=140).value

    def theirs(probability, reward, t):
        return jax.vmap(lambda p, r: plain.swept("soft", None, p, r, t, 140))(probability, reward)

    by_model = jax.tree.map(lambda x: x[:, None] if x.ndim > 2 else x, mdp)
    sides = [
        compiled("cia_jax", ours, by_model, heat),
        compiled("plain JAX", theirs, mdp.probability, mdp.reward, heat),
    ]
    size = 140 * 25 * len(heat) * mdp.batch_shape[0]
    return Workload(sides, floor_seconds=floor(8 * size, 200 * size, 4 * size))


def single(side, horizon):
    mdp, arrays = grid(side)
    return Workload(
        [
            compiled(
                "cia_jax", lambda m, t: cia.solve(m, temperature=t, horizon=horizon).value, mdp, 1.0
            ),
            compiled("plain JAX", lambda *a: plain.values("soft", *a, horizon), *arrays, 1.0),
        ]
    )
