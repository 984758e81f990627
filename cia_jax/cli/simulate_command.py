"""`cia-jax simulate`."""

import jax
import numpy as np

import cia_jax as cia

from .. import display
from ..model.grid import Grid
from . import destinations, terminal
from .flags import SimulateFlags
from .request import Request

_SHOWN_ROWS = 10


def run(flags: SimulateFlags) -> None:
    destinations.check(flags)
    request = Request.of(flags)
    temperature, settings = request.single("simulate")
    request.describe()
    with display.progress("simulating"):
        plan = cia.solve(request.mdp, temperature=temperature, **settings)
        key, steps = jax.random.key(flags.seed), flags.steps or request.steps
        episodes = cia.rollout(key, plan, episodes=flags.episodes, steps=steps)
        choices = cia.choices_table(request.model, episodes)
    if choices.empty:
        raise ValueError("no action is possible where episodes start; check --start and --goal")

    terminal.table(dict(choices.head(_SHOWN_ROWS).items()))
    terminal.say(
        f"{len(choices):,} choices in {flags.episodes:,} episodes at temperature "
        f"{temperature:g}; {np.asarray(episodes.ended).sum():,} ended, "
        f"mean return {np.asarray(episodes.total_return).mean():.6g}"
    )
    grid = request.model.layout if isinstance(request.model.layout, Grid) else None
    destinations.save(
        flags,
        lambda: choices,
        lambda: cia.plot.rollouts(episodes, grid, states=request.model.states),
        request.caption,
    )
