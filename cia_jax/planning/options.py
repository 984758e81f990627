"""The options of a plan, and their checks."""

import dataclasses
import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..model import checks
from ..model.mdp import MDP
from ..model.memory import require_device_memory
from ..numerics.records import batched, record, static

# Enough to cross any model several times, and for a small one to converge by backups alone.
_LEAST_ITERATIONS = 100_000
_MOST_ITERATIONS = 2**28
# Iteration suits a discount of up to 0.999. Past that, a direct solve pays on larger models.
_LEAST_EXIT_PROBABILITY = 0.00099
_DENSE_STATES, _DENSE_STATES_IF_PATIENT = 160, 400


@record
class Options:
    """The checked arguments of `solve`, and what follows from them. Static ones recompile."""

    temperature: Array = batched(checks.WEIGHT)
    discount: Array | None = batched(checks.FRACTION)
    exit_probability: Any = batched(checks.FRACTION)
    """`1 − discount`, taken before rounding: float32 holds 1 − 0.9999 to only four digits."""
    risk: Array | None = batched(checks.FINITE)
    terminal_value: Array | None = batched(checks.REWARD, 1)
    step_reward: Array | None = batched(checks.REWARD, 3)
    horizon: int | None = static()
    backup: str = static()
    prior: str = static()
    tolerance: float | None = static()
    max_iterations: int = static()
    undiscounted: bool = static()
    """Whether some member may have neither a horizon nor a discount."""
    linear_solver: str = static()
    """With no horizon: "dense", "sparse" or "iterative". See `linear`."""
    linear_in_z: bool = static()
    """Whether the backup is linear in `exp(V/β)`, and stays so whatever is differentiated."""
    warm: bool = static()
    """For such a backup, whether the temperature is known, and above 0."""

    @property
    def uses_host(self) -> bool:
        """Whether a solve with no horizon may call SciPy."""
        return self.undiscounted or self.linear_solver == "sparse"


def options_of(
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
) -> Options:
    """The arguments as arrays of one float type, or a `ValueError` that says what is wrong."""
    _require_model(mdp)
    if unknown:
        known_options = ", ".join(options_of.__kwdefaults__ or ())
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
    exits, least_exit = None, 1.0
    if discount is not None:
        exactly = checks.as_array("discount", discount)
        discount = array("discount", discount, checks.FRACTION, {})
        known = checks.is_known(exactly)
        exits = (
            checks.on_device(np.asarray(1 - np.asarray(exactly, float), dtype))
            if known
            else 1 - discount
        )
        if horizon is None:
            least_exit = 1 - float(np.asarray(exactly).max(initial=0)) if known else 0.0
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
    linear = least_exit == 0 and checks.is_known(exactly) and bool((np.asarray(exactly) == 1).all())
    linear &= backup == "exact" or mdp.certain
    options = Options(
        temperature=checks.checked("temperature", temperature, checks.WEIGHT, {}, dtype),
        discount=discount,
        exit_probability=exits,
        risk=array("risk", risk, checks.FINITE, {}),
        terminal_value=array("terminal_value", terminal_value, checks.REWARD, states),
        step_reward=step_reward,
        horizon=horizon,
        backup=backup,
        prior=_prior(mdp, backup, prior),
        tolerance=tolerance,
        max_iterations=max_iterations,
        undiscounted=least_exit == 0,
        linear_solver=_linear_solver(mdp, least_exit),
        linear_in_z=linear,
        warm=linear and _is_warm(temperature),
    )
    if 0 in (shape := batch_shape(mdp, options)):
        raise ValueError(f"the batch is empty: its shape is {shape}")
    return _refusing_faint(mdp, options)


def _refusing_faint(mdp: MDP, options: Options) -> Options:
    """The exact backup and risk weigh an outcome by an exponential, which can outgrow any rarity.

    At a temperature or a risk of 0 it matters only that the outcome is possible.
    """
    exact = options.backup == "exact"
    tilt = options.temperature if exact else options.risk
    if tilt is None or (checks.is_known(tilt) and not np.asarray(tilt).any()):
        return options
    arrays = {"probability": (mdp.probability, list(dict(mdp.outcome_axes)))}
    if exact and mdp.given_initial is not None:
        arrays["initial"] = mdp.given_initial, ["state"]
    temperature = options.temperature
    for name, (x, axes) in arrays.items():
        if entry := checks.faint_entry(name, x, axes):
            what = "the exact backup" if exact else "risk"
            raise ValueError(f"{what} can make the rarest outcome matter, and {entry}")
        if not checks.is_known(x):
            # Traced input cannot raise, and a NaN temperature marks the plan as invalid.
            temperature += jnp.where(checks.is_faint(x).any() & tilt.any(), jnp.nan, 0)
    return dataclasses.replace(options, temperature=temperature)


def batch_shape(mdp: MDP, options: Options) -> tuple[int, ...]:
    """The shape that all leading axes broadcast to."""
    return checks.batch_shape(checks.batch_shapes(mdp, options))


def working_numbers(mdp: MDP, options: Options) -> int:
    """Roughly how many numbers one member's solve holds at once."""
    horizon = options.horizon
    return (mdp.n_states + 1) * (mdp.n_actions + 8 if horizon is None else horizon + 1)


def require_room(
    mdp: MDP, options: Options, numbers_each: int, what: str, batch: tuple[int, ...] | None = None
) -> None:
    """Raises `ValueError` unless every member can have this many numbers."""
    members = math.prod(batch_shape(mdp, options) if batch is None else batch)
    horizon = options.horizon
    sizes = [f"{mdp.n_states:,} states"]
    sizes += [f"horizon {horizon:,}"] if horizon else []
    sizes += [f"a batch of {members:,}"] * (members > 1)
    n_bytes = members * numbers_each * options.temperature.dtype.itemsize
    require_device_memory(n_bytes, f"{what} for {', '.join(sizes)}", (mdp, options))


def _linear_solver(mdp: MDP, least_exit: float) -> str:
    """The method for a model in which each step ends the episode with at least this chance."""
    patient = least_exit < _LEAST_EXIT_PROBABILITY
    if mdp.schedule is not None:
        return "sparse"
    if mdp.n_states <= (_DENSE_STATES_IF_PATIENT if patient else _DENSE_STATES):
        return "dense"
    return "sparse" if patient else "iterative"


def _is_warm(temperature: Any) -> bool:
    return checks.is_known(temperature) and bool(np.min(temperature, initial=1) > 1e-30)


def _require_model(mdp: Any) -> None:
    if not isinstance(mdp, MDP):
        hint = ": pass its .mdp" if isinstance(getattr(mdp, "mdp", None), MDP) else ""
        raise ValueError(f"mdp must be an MDP, not {type(mdp).__name__}{hint}")
    if mdp.is_stack:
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
