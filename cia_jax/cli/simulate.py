"""`cia-jax simulate`."""

import jax
import numpy as np

import cia_jax as cia

from ..model.grid import Grid
from . import outputs, terminal
from .options import Simulate
from .problem import Problem

_SHOWN_ROWS = 10


def run(options: Simulate) -> None:
    outputs.check(options)
    problem = Problem.of(options)
    temperature, settings = problem.single("simulate")
    problem.describe()
    with terminal.progress("simulating"):
        plan = cia.solve(problem.mdp, temperature=temperature, **settings)
        key, steps = jax.random.key(options.seed), options.steps or problem.steps
        episodes = cia.rollout(key, plan, episodes=options.episodes, steps=steps)
        choices = cia.choices_table(problem.model, episodes)
    if choices.empty:
        raise ValueError("no action is possible where episodes start; check --start and --goal")

    terminal.table(dict(choices.head(_SHOWN_ROWS).items()))
    terminal.say(
        f"{len(choices):,} choices in {options.episodes:,} episodes at temperature "
        f"{temperature:g}; {np.asarray(episodes.ended).sum():,} ended, "
        f"mean return {np.asarray(episodes.total_return).mean():.6g}"
    )
    grid = problem.model.layout if isinstance(problem.model.layout, Grid) else None
    outputs.save(
        options,
        lambda: choices,
        lambda: cia.plot.rollouts(episodes, grid, states=problem.model.states),
        problem.caption,
    )
