"""The models and batches that workloads share, and the usual way to pit two functions."""

import math

import jax
import numpy as np

import cia_jax as cia

from . import plain
from .floor import ON_CPU
from .measure import WITHOUT_JIT, Workload, compiled, eager

HORIZON = 60


def batch_size(size):
    """It varies with the size, so that it seldom fills a whole number of vector registers."""
    return (43 if ON_CPU else 235) + size % 15


def temperatures(count, coldest=0.01):
    return np.geomspace(coldest, 10, count, dtype=np.float32)


def grid(n_states, slip=0.2):
    """A nearly square grid of about this size, for the library and for plain JAX."""
    height = math.isqrt(n_states)
    width = round(n_states / height)
    width += (height * width).bit_count() == 1
    mdp = cia.examples.random_grid(height, width, slip=slip)
    next_state, probability = cia.Grid.open(height, width).successors(slip)
    return mdp, plain.Model(next_state, probability if slip else None, mdp.reward)


def simulate(plan, episodes, steps=None):
    return cia.rollout(jax.random.key(0), plan, episodes, steps)


def over_batch(function):
    """Maps `function(model, x)` over `x`."""
    return jax.vmap(function, (None, 0))


def contest(ours, theirs, without_jit=True, **options):
    """Each side is a function and then its arguments. The options are the workload's."""
    sides = [compiled("cia_jax", *ours), compiled("plain JAX", *theirs)]
    return Workload(sides + [eager(WITHOUT_JIT, *ours)] * without_jit, **options)


def on_grid(n_states, ours, theirs, **options):
    """`ours(mdp, temperatures)` against `theirs(model, temperature)` under `vmap`."""
    (mdp, model), heat = grid(n_states), temperatures(batch_size(n_states))
    return contest((ours, mdp, heat), (over_batch(theirs), model, heat), **options)
