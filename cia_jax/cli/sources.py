"""What MODEL names: an example, a Gymnasium id or a file."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

import cia_jax as cia

from ..examples import bus_engine, gambles, gridworlds
from ..model.grid import GOAL, HAZARD, Grid
from ..model.labelled import LabelledMDP
from ..model.names import quoted
from . import parsing
from .flags import Flags

_SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")
_GYMNASIUM_ID = re.compile(r"([\w.]+:)?([\w-]+/)?[\w.-]+-v\d+")


class Source(NamedTuple):
    """A model, and what it assumes until told otherwise.

    Built-in costs are weights of features and no part of the model's own reward, so that a fit
    estimates the whole cost rather than a change to it.
    """

    model: LabelledMDP
    weights: Mapping[str, float] = {}
    horizon: int | None = None
    discount: float | None = None
    steps: int | None = None


def load(flags: Flags) -> Source:
    name, path = flags.model, Path(flags.model)
    if example := _example(name):
        return example._replace(model=replace(example.model, numbered=True))
    if path.is_file():
        return _read(path, flags)
    if path.exists():
        raise ValueError(f"{name} is not a regular file")
    if _GYMNASIUM_ID.fullmatch(name):
        from ..io.gym import read_gymnasium

        return Source(read_gymnasium(name))
    raise ValueError(
        f"{quoted(name, 200)} is not a file, a Gymnasium id such as FrozenLake-v1, or an example "
        f"({', '.join(_EXAMPLES)}, grid:20x30)"
    )


def _example(name: str) -> Source | None:
    if size := re.fullmatch(r"grid:(\d+)x(\d+)", name):
        layout = gridworlds.corner_to_corner(int(size[1]), int(size[2]))
        return _grid(layout, {"step": -1.0})._replace(horizon=2 * sum(layout.shape))
    return _EXAMPLES[name]() if name in _EXAMPLES else None


def _read(path: Path, flags: Flags) -> Source:
    suffix = path.suffix.lower()
    if suffix == ".npz":
        return Source(cia.read_npz(path))
    if suffix == ".map":
        return Source(cia.read_map(path, cost=0), {"length": -1.0})
    if suffix == ".tntp":
        model = cia.read_tntp(path, cost=None)
        # A file that calls its times something else needs --weights.
        timed = "free_flow_time" in model.features or not flags.weights
        return Source(model, {"free_flow_time": -1.0} if timed else {})
    if suffix in _SPREADSHEETS:
        raise ValueError(f"{path} is a workbook; save the sheet as CSV UTF-8")
    model = cia.read_transitions(
        path,
        goal=flags.goal,
        columns=parsing.columns(flags.columns, "--columns"),
        decimal=flags.decimal,
        encoding=flags.encoding,
    )
    return Source(model)


def _grid(layout: Grid, weights: Mapping[str, float]) -> Source:
    mdp = layout.mdp(step_reward=0.0)
    features = {"step": np.broadcast_to(1.0, (mdp.n_states, mdp.n_actions))}
    entering = {}
    for name, symbol in (("goal", GOAL), ("hazard", HAZARD)):
        if name in weights:
            next_state, probability = layout.successors(slip=0.2)
            entering[name] = 1.0 * layout.marked(symbol)[next_state]
            features[name] = (probability * entering[name]).sum(axis=-1)
    model = LabelledMDP.of(mdp, features=features, outcome_features=entering, layout=layout)
    return Source(model, weights)


def _gridworld() -> Source:
    return _grid(gridworlds.GRIDWORLD, gridworlds.GRIDWORLD_REWARDS)._replace(horizon=140)


def _gamble() -> Source:
    model = LabelledMDP.of(gambles.gamble(), gambles.GAMBLE_STATES, gambles.GAMBLE_ACTIONS)
    return Source(model, horizon=1)


def _bus() -> Source:
    names = bus_engine.BUS_FEATURES
    features = dict(zip(names, np.moveaxis(bus_engine.bus_features(), -1, 0), strict=True))
    model = LabelledMDP.of(bus_engine.bus(0, 0), actions=bus_engine.BUS_ACTIONS, features=features)
    weights = dict(zip(names, bus_engine.BUS_COSTS, strict=True))
    return Source(model, weights, discount=0.9999, steps=120)


def _random() -> Source:
    return Source(LabelledMDP.of(cia.examples.random_mdp()), horizon=50)


_EXAMPLES: dict[str, Callable[[], Source]] = {
    "gridworld": _gridworld,
    "gamble": _gamble,
    "bus": _bus,
    "random": _random,
}
