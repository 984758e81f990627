"""Checking the arguments of `solve`."""

import dataclasses
import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..model import checks
from ..model.mdp import MDP
from ..model.memory import require_memory
from . import linear
from .problem import Method, Settings

# Enough to cross any model several times, and for a small one to converge by sweeps alone.
_LEAST_ITERATIONS = 100_000
_MOST_ITERATIONS = 2**28


def settings_of(
    mdp: MDP,
    *,
    temperature: Any = 1.0,
    horizon: int | None = None,
    discount: Any = None,
    backup: str = "soft",
    prior: str | None = None,
    terminal_value: Any = None,
    step_reward: Any = None,
    risk: Any = None,
    tolerance: float | None = None,
    max_iterations: int | None = None,
    **unknown: Any,
) -> Settings:
    """The arguments as arrays of one float type, or a `ValueError` that says what is wrong."""
    _require_model(mdp)
    if unknown:
        known_options = ", ".join(settings_of.__kwdefaults__ or ())
        raise TypeError(f"there is no option {min(unknown)!r}; a plan's are {known_options}")
    if backup not in ("soft", "exact"):
        raise ValueError(f'backup is {backup!r}, but must be "soft" or "exact"')
    if risk is not None and backup == "exact":
        raise ValueError('risk is for backup="soft": the exact backup fixes it at 1 / temperature')
    if horizon is None and discount is None:
        raise ValueError("give horizon, discount or both; discount=1 plans until the episode ends")
    horizon = None if horizon is None else checks.count("horizon", horizon, 1)
    given = temperature, discount, terminal_value, step_reward, risk
    dtype = checks.float_type(*jax.tree.leaves(mdp), *given)
    states = {"state": mdp.n_states}

    def array(name: str, x: Any, rule: checks.Rule, axes: dict[str, int]) -> Any:
        return None if x is None else checks.checked(name, x, rule, axes, dtype)

    if step_reward is not None:
        if horizon is None:
            raise ValueError("step_reward needs a horizon")
        per_state = checks.as_array("step_reward", step_reward).shape[-1:] == (1,)
        axes = {"step": horizon, **states, "action": 1 if per_state else mdp.n_actions}
        step_reward = array("step_reward", step_reward, checks.REWARD, axes)
    leak, least_leak = None, 1.0
    if discount is not None:
        exactly = checks.as_array("discount", discount)
        discount = array("discount", discount, checks.FRACTION, {})
        known = checks.is_known(exactly)
        leak = (
            checks.on_device(np.asarray(1 - np.asarray(exactly, float), dtype))
            if known
            else 1 - discount
        )
        if horizon is None:
            least_leak = 1 - float(np.asarray(exactly).max(initial=0)) if known else 0.0
        if backup == "exact" and horizon is None and known and (np.asarray(exactly) < 1).any():
            raise ValueError(
                "the exact backup has no stationary form with a discount below 1: give a horizon,"
                ' or use backup="soft"'
            )
    if tolerance is not None and not (
        isinstance(tolerance, numbers.Real) and 0 < float(tolerance) < 1
    ):
        raise ValueError(f"tolerance is {tolerance!r}, but must be a number between 0 and 1")
    if max_iterations is None:
        max_iterations = max(_LEAST_ITERATIONS, 8 * mdp.n_states)
    max_iterations = min(checks.count("max_iterations", max_iterations, 1), _MOST_ITERATIONS)
    settings = Settings(
        temperature=checks.checked("temperature", temperature, checks.WEIGHT, {}, dtype),
        discount=discount,
        leak=leak,
        risk=array("risk", risk, checks.FINITE, {}),
        terminal_value=array("terminal_value", terminal_value, checks.REWARD, states),
        step_reward=step_reward,
        method=Method(
            backup=backup,
            prior=_prior(mdp, backup, prior),
            horizon=horizon,
            undiscounted=least_leak == 0,
            linear=linear.method_for(mdp, least_leak),
            linear_in_z=least_leak == 0 and _is_linear(mdp, backup, exactly, temperature),
            can_rest=mdp.can_rest,
            tolerance=tolerance,
            max_iterations=max_iterations,
        ),
    )
    if 0 in (shape := batch_shape(mdp, settings)):
        raise ValueError(f"the batch is empty: its shape is {shape}")
    return _refusing_faint(mdp, settings)


def _refusing_faint(mdp: MDP, settings: Settings) -> Settings:
    """The exact backup and risk weigh an outcome by an exponential, which can outgrow any rarity.

    At a temperature or a risk of 0 it matters only that the outcome is possible.
    """
    exact = settings.method.backup == "exact"
    tilt = settings.temperature if exact else settings.risk
    if tilt is None or (checks.is_known(tilt) and not np.asarray(tilt).any()):
        return settings
    arrays = {"probability": (mdp.probability, list(dict(mdp.outcome_axes)))}
    if exact and mdp.given_initial is not None:
        arrays["initial"] = mdp.given_initial, ["state"]
    temperature = settings.temperature
    for name, (x, axes) in arrays.items():
        if entry := checks.faint_entry(name, x, axes):
            what = "the exact backup" if exact else "risk"
            raise ValueError(f"{what} can make the rarest outcome matter, and {entry}")
        if not checks.is_known(x):
            # Traced input cannot raise, and a NaN temperature marks the plan as invalid.
            temperature += jnp.where(checks.is_faint(x).any() & tilt.any(), jnp.nan, 0)
    return dataclasses.replace(settings, temperature=temperature)


def batch_shape(mdp: MDP, settings: Settings) -> tuple[int, ...]:
    """The shape that all leading axes broadcast to."""
    return checks.batch_shape(mdp.batch_shapes() | settings.batch_shapes())


def working_numbers(mdp: MDP, settings: Settings) -> int:
    """Roughly how many numbers one member's solve holds at once."""
    horizon = settings.method.horizon
    return (mdp.n_states + 1) * (mdp.n_actions + 8 if horizon is None else horizon + 1)


def require_room(
    mdp: MDP, settings: Settings, numbers_each: int, what: str, batch: tuple[int, ...] | None = None
) -> None:
    """Raises `ValueError` unless every member can have this many numbers."""
    members = math.prod(batch_shape(mdp, settings) if batch is None else batch)
    horizon = settings.method.horizon
    sizes = [f"{mdp.n_states:,} states"]
    sizes += [f"horizon {horizon:,}"] if horizon else []
    sizes += [f"a batch of {members:,}"] * (members > 1)
    n_bytes = members * numbers_each * settings.temperature.dtype.itemsize
    require_memory(n_bytes, f"{what} for {', '.join(sizes)}")


def _is_linear(mdp: MDP, backup: str, discount: Any, temperature: Any) -> bool:
    if not checks.is_known((discount, temperature)):
        return False
    certain = mdp.layout is not None and all(len(block) == 1 for block in mdp.layout.next_state)
    certain = certain and checks.is_known(mdp.probability)
    warm = np.min(temperature, initial=1) > 1e-30
    return bool(warm and (np.asarray(discount) == 1).all() and (backup == "exact" or certain))


def _require_model(mdp: Any) -> None:
    if not isinstance(mdp, MDP):
        hint = ": pass its .mdp" if isinstance(getattr(mdp, "mdp", None), MDP) else ""
        raise ValueError(f"mdp must be an MDP, not {type(mdp).__name__}{hint}")
    if mdp.layout is not None and mdp.layout.next_state[0].ndim != 3:
        raise ValueError(
            "mdp is a stack of sparse models, each with its own index tables. Use jax.vmap over it,"
            " or give one model's arrays leading axes"
        )


def _prior(mdp: MDP, backup: str, prior: Any) -> str:
    if mdp.action_prior is not None:
        if prior is not None:
            raise ValueError(
                f"prior is {prior!r}, but the model has its own action_prior: give one"
            )
        return "model"
    if prior is None:
        return "uniform" if backup == "exact" else "counting"
    if not (isinstance(prior, str) and prior in ("uniform", "counting")):
        raise ValueError(
            f'prior is {prior!r}, but must be "uniform" or "counting". Weights go in the'
            " model's action_prior"
        )
    return prior
