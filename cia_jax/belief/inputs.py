"""Checking sensors, beliefs and sequences, and lining them up with a model's batch."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..model import checks
from ..model.mdp import MDP
from ..numerics.failure import repair
from ..planning.lanes import over_lanes
from ..planning.options import Options, options_of
from ..planning.problem import Problem

MISSING = -1

_OWN_AXES = {
    "sensor": 2,
    "belief": 1,
    "observations": 1,
    "actions": 1,
    "preference": 1,
    "curiosity": 0,
}


def options_for(mdp: MDP, others: tuple, **plan_options: Any) -> Options:
    """`options_of`, in a float type that is wide enough for the other arrays too."""
    options = options_of(mdp, **plan_options)
    dtype = checks.float_type(options.temperature, *others)
    if dtype == options.temperature.dtype:
        return options
    return options_of(dataclasses.replace(mdp, reward=mdp.reward.astype(dtype)), **plan_options)


def sensor_of(sensor: Any, n_states: int, dtype: Any) -> Array:
    """`[..., S, O]`."""
    shape = checks.as_array("sensor", sensor).shape
    if len(shape) < 2 or shape[-2] != n_states:
        raise ValueError(
            f"sensor has shape {shape}, but must be [..., state, observation] with {n_states}"
            " states" + (". Transpose it with swapaxes(-2, -1)" if n_states in shape[-1:] else "")
        )
    return checks.distribution(
        "sensor", sensor, {"state": n_states, "observation": shape[-1]}, dtype
    )


def bracketed(infer: Callable, mdp: MDP, sensor: Array | None, throw: bool) -> Any:
    """`infer(mdp, sensor)`, less whatever depends on the size of a faint probability.

    Bayes' rule can magnify one without limit. Its true size lies between 0 and what is stored, so
    a result stands if both ends give it.
    """
    upper = infer(mdp, sensor)
    entry = (
        checks.faint_entry("sensor", sensor, ["state", "observation"])
        or checks.faint_entry("probability", mdp.probability, list(dict(mdp.outcome_axes)))
        or checks.faint_entry("initial", mdp.given_initial, ["state"])
    )
    if entry is None:
        return upper
    probability, initial, sensor = jax.tree.map(
        lambda p: jnp.where(checks.is_faint(p), 0, p), (mdp.probability, mdp.given_initial, sensor)
    )
    lower = infer(dataclasses.replace(mdp, probability=probability, given_initial=initial), sensor)

    def agreed(x: Array, other: Array) -> Array:
        if x.dtype == bool:
            return x
        rounding = 16 * jnp.finfo(x.dtype).eps
        same = jnp.isclose(x, other, rounding, rounding, equal_nan=True)
        if throw and checks.is_known(same) and not np.asarray(same).all():
            raise ValueError(f"what was seen makes very small probabilities matter, and {entry}")
        return x * jnp.where(same, 1, jnp.nan)

    return jax.tree.map(agreed, upper, lower)


def codes(name: str, x: Any, size: int, axes: tuple[str, ...] = ("step",)) -> Array:
    """Whole numbers below `size`, or −1. A bad traced one becomes `size`, for `in_range`."""
    x = checks.as_array(name, x)
    if x.ndim < len(axes):
        raise ValueError(f"{name} has shape {x.shape}, but must be [..., {', '.join(axes)}]")
    if not jnp.issubdtype(x.dtype, jnp.signedinteger):
        x = x.astype(float)
    rule = checks.Rule(
        lambda x: (x >= MISSING) & (x < size) & (x == x.round()),
        f"a whole number from 0 to {size - 1}, or -1",
        size,
    )
    checks.require(name, x, rule, axes)
    if checks.is_known(x):
        return jnp.asarray(np.array(x, np.int32))
    return jnp.where(rule.accepts(x), x, size).astype(jnp.int32)


def in_range(x: Array, size: int) -> Array:
    """Whether each sequence from `codes` is sound."""
    return (x < size).all(-1)


def actions_between(actions: Any, n_actions: int, name: str, seen: Array) -> Array:
    """`[..., T]`, for the T + 1 things that were `seen`. None stands for all −1."""
    steps = seen.shape[-1] - 1
    if steps < 0:
        raise ValueError(f"{name} is empty, but must begin with step 0")
    actions = codes("actions", np.full(steps, MISSING) if actions is None else actions, n_actions)
    if actions.shape[-1] != steps:
        raise ValueError(
            f"actions has {actions.shape[-1]} steps, but must have {steps}: one fewer than {name}"
        )
    return actions


def batch_of(mdp: MDP, options: Options, tables: dict[str, Array]) -> tuple[int, ...]:
    """The shape that the leading axes of the model, its options and the named tables make."""
    shapes = {name: x.shape[: x.ndim - _OWN_AXES[name]] for name, x in tables.items()}
    shape = checks.batch_shape(checks.batch_shapes(mdp, options) | shapes)
    if 0 in shape:
        raise ValueError(f"the batch is empty: its shape is {shape}")
    return shape


def over_batch(kernel: Callable, mdp: MDP, options: Options, tables: dict[str, Array]) -> Any:
    """`kernel(problem, **tables)` over lanes, where the tables may add batch axes of their own."""
    shape = batch_of(mdp, options, tables)
    temperature = jnp.broadcast_to(options.temperature, shape)
    problem = Problem.of(mdp, dataclasses.replace(options, temperature=temperature))
    tables = {
        name: jnp.expand_dims(x, range(len(shape) + _OWN_AXES[name] - x.ndim))
        for name, x in tables.items()
    }
    return over_lanes(lambda problem, tables: kernel(problem, **tables), problem, tables)


def screened(x: Array, rule: checks.Rule, own_axes: int) -> tuple[Array, Array]:
    """`x` with harmless numbers for bad traced ones, and whether each member had none."""
    ok = rule.accepts(x)
    return repair(ok, x, jnp.asarray(rule.stand_in, x.dtype)), ok.all(
        range(x.ndim - own_axes, x.ndim)
    )
