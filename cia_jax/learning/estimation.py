"""Fitting rewards, temperatures, or any parameters of a plan."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import Array

from ..forward.sampling import Episodes
from ..model import checks
from ..model.mdp import MDP
from ..model.memory import require_memory
from ..numerics.devices import fetched, placed, spread_of
from ..planning.options import batch_shape, options_of
from ..planning.plan import Plan
from ..planning.solve import solve
from .counts import as_demonstrations
from .demonstrations import Demonstrations
from .fit import Fit
from .history import History, Show
from .objective import Objective
from .parameters import Parameters
from .search import search


def fit_model(
    model: Callable[[Any], Plan],
    init: Any,
    demos: Demonstrations | Episodes,
    *,
    penalty: Callable[[Any], Any] | None = None,
    optimizer: Any = None,
    max_iterations: int | None = None,
    names: Sequence[str] | None = None,
    progress: Show = None,
) -> Fit:
    """Finds the parameters under which the choices are most likely.

    Args:
        model: a function from the parameters to a plan, which JAX can differentiate.
        init: any pytree of numbers. If its plan has no finite solution, others are tried.
        demos: the choices.
        penalty: a function of the parameters, subtracted from the total log-likelihood.
        optimizer: any optax optimiser. The default needs no tuning: Newton's method for up to 24
            parameters, and L-BFGS for more.
        max_iterations: by default 200 for Newton's method, and otherwise 2,000.
        names: one for each number in `init`. By default they come from its keys.
        progress: whether to show a line of progress, or a function of the iteration and the
            log-likelihood. By default a slow fit shows it in a terminal or a notebook.
    """
    parameters, start = Parameters.of(init, names, "params")
    objective = Objective.of(model, penalty, parameters, demos, None)
    return _fit(objective, start, None, optimizer, max_iterations, progress)


def fit_reward(
    mdp: MDP,
    features: Any,
    demos: Demonstrations | Episodes,
    *,
    init: Any = None,
    penalty: Callable[[Any], Any] | None = None,
    optimizer: Any = None,
    max_iterations: int | None = None,
    names: Sequence[str] | None = None,
    progress: Show = None,
    **plan_options: Any,
) -> Fit:
    """Fits the `[F]` weights in `reward = mdp.reward + features @ weights`, from zeros by default.

    `features` is `[S, A, F]` or `[S, 1, F]`, with a leading axis if it differs by task.
    `plan_options` go to `solve`, and the rest are as for `fit_model`.
    """
    temperature = options_of(mdp, **plan_options).temperature
    dtype = checks.float_type(temperature, features, init)
    shape = checks.as_array("features", features).shape
    n_actions = 1 if shape[-2:-1] == (1,) else mdp.n_actions
    axes = {"state": mdp.n_states, "action": n_actions, "feature": shape[-1] if shape else 1}
    features = checks.checked("features", features, checks.FINITE, axes, dtype)
    init = np.zeros(shape[-1], dtype) if init is None else np.asarray(init, dtype)
    if init.shape != shape[-1:]:
        raise ValueError(f"init has shape {init.shape}, but there are {shape[-1]} features")
    parameters, start = Parameters.of(init, names, "weight")

    def model(weights: Array) -> Plan:
        return solve(mdp.replace(reward=mdp.reward + (features * weights).sum(-1)), **plan_options)

    # If the start has no finite solution, each feature is made a cost of about one temperature.
    columns = fetched(features).reshape(-1, shape[-1])
    typical = np.abs(columns).sum(0) / np.maximum(np.count_nonzero(columns, axis=0), 1)
    safer = -np.sign(columns.sum(0)) * fetched(temperature).mean() / np.where(typical, typical, 1)
    objective = Objective.of(model, penalty, parameters, demos, None)
    return _fit(objective, start, safer, optimizer, max_iterations, progress)


def fit_temperature(
    mdp: MDP,
    demos: Demonstrations | Episodes,
    *,
    init: Any = 1.0,
    groups: Any = None,
    penalty: Callable[[Any], Any] | None = None,
    optimizer: Any = None,
    max_iterations: int | None = None,
    names: Sequence[str] | None = None,
    progress: Show = None,
    **plan_options: Any,
) -> Fit:
    """Fits the temperature, which stays positive, or one for each subject or group.

    Where the model has no batch axis of its own, each `task` of the demonstrations is a subject
    with its own temperature. Where it has, tasks share one temperature. `groups` `[tasks]`
    overrides both: task i has temperature `groups[i]`. All are fitted in one batch, which is
    spread over devices as `init` is.

    `plan_options` go to `solve`, and the rest are as for `fit_model`.
    """
    if "temperature" in plan_options:
        raise ValueError("temperature is what is being fitted: give its start as init")
    settings, demos = options_of(mdp, **plan_options), as_demonstrations(demos)
    spread, dtype = spread_of(init), checks.float_type(settings.temperature, init)
    init = fetched(checks.as_array("init", init)).astype(dtype)
    checks.require("init", init, checks.POSITIVE, ["index"] * init.ndim)
    if groups is None and demos.task is not None and (init.ndim or not batch_shape(mdp, settings)):
        size = len(init) if init.ndim else int(demos.task.max()) + 1
        require_memory(64 * size * mdp.n_states, f"one temperature for each of {size:,} tasks")
        groups = np.arange(size)
    if groups is not None:
        if demos.task is None:
            raise ValueError("groups gives each task a temperature, so the choices need a task")
        groups = checks.indices("groups", groups, len(init) if init.ndim else None, ["task"])
        init = init if init.ndim else np.full(groups.max() + 1, init)
    if init.ndim != (groups is not None):
        raise ValueError(f"init has shape {init.shape}, but must be a number, or one for each task")

    def model(fitted: Array) -> Plan:
        temperature = fitted if groups is None else fitted[groups]
        if spread is not None:
            temperature = placed(temperature, spread)
        return solve(mdp, temperature=temperature, **plan_options)

    parameters, start = Parameters.of(init, names, "temperature", positive=True)
    # A penalty may tie the temperatures together. Without one, each is a problem of its own.
    objective = Objective.of(model, penalty, parameters, demos, groups if penalty is None else None)
    return _fit(objective, start, None, optimizer, max_iterations, progress)


def _fit(
    objective: Objective,
    start: np.ndarray,
    safer: np.ndarray | None,
    optimizer: Any,
    max_iterations: int | None,
    show: Show,
) -> Fit:
    if max_iterations is not None:
        checks.count("max_iterations", max_iterations, 1)
    if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise ValueError("optimizer must be an optax optimiser, such as optax.adam(0.01)")
    history = History(show)
    try:
        start = start.reshape(objective.n_blocks, -1)
        ending = search(objective, start, safer, optimizer, max_iterations, history)
    finally:
        history.close()
    return Fit(objective, ending, history.log_likelihoods)
