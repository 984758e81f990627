"""Everything that determines a plan, in the form that kernels take."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from ..model import checks
from ..model.mdp import MDP
from ..model.storage import Storage
from ..numerics.failure import nan_unless_zero, repair
from ..numerics.records import record, static
from ..numerics.reductions import extremes


@dataclasses.dataclass(frozen=True)
class Method:
    """The choices that change what is compiled."""

    backup: str
    prior: str
    horizon: int | None
    undiscounted: bool
    """Whether some member may have neither a horizon nor a discount."""
    linear: str
    """How linear systems are solved when there is no horizon: "dense", "sparse" or "iterative"."""
    linear_in_z: bool
    """Whether the backup is linear in `exp(V/β)`, and stays so whatever is differentiated."""
    can_rest: bool
    tolerance: float | None
    max_iterations: int


@record
class Settings:
    """The checked arguments of `solve`."""

    temperature: Array
    discount: Array | None
    leak: Array | None
    """`1 − discount`, taken before rounding: float32 holds 1 − 0.9999 to only four digits."""
    risk: Array | None
    terminal_value: Array | None
    step_reward: Array | None
    method: Method = static()

    def batch_shapes(self) -> dict[str, tuple[int, ...]]:
        """The leading axes of each array that was given."""
        return {
            name: x.shape[: x.ndim - rank]
            for name, (_, rank) in _SETTINGS.items()
            if name != "leak" and (x := getattr(self, name)) is not None
        }


_SETTINGS = {
    "temperature": (checks.WEIGHT, 0),
    "discount": (checks.FRACTION, 0),
    "leak": (checks.FRACTION, 0),
    "risk": (checks.FINITE, 0),
    "terminal_value": (checks.REWARD, 1),
    "step_reward": (checks.REWARD, 3),
}


def inputs(mdp: MDP, settings: Settings) -> dict[str, tuple[Any, checks.Rule, int]]:
    """Each array that may be batched, with its rule and the number of axes that are its own."""
    outcomes = len(mdp.outcome_axes)
    return {
        "probability": (mdp.probability, checks.WEIGHT, outcomes),
        "outcome_reward": (mdp.outcome_reward, checks.REWARD, outcomes),
        "terminated": (mdp.terminated, checks.FLAG, outcomes),
        "reward": (mdp.reward, checks.REWARD, 2),
        "action_prior": (mdp.action_prior, checks.WEIGHT, 2),
        "terminal": (mdp.terminal, checks.FLAG, 1),
        "initial": (mdp.initial, checks.WEIGHT, 1),
    } | {name: (getattr(settings, name), *kind) for name, kind in _SETTINGS.items()}


@record
class Arrays:
    """Arrays of one float type and one number of batch axes, each of length 1 or full."""

    probability: Array
    outcome_reward: Array | None
    terminated: Array | None
    reward: Array
    action_prior: Array | None
    terminal: Array
    initial: Array
    temperature: Array
    discount: Array | None
    leak: Array | None
    risk: Array | None
    terminal_value: Array | None
    step_reward: Array | None
    valid: Array
    """False where traced input was bad. Harmless numbers stand in, so no NaN leaks out."""


@record
class Problem:
    """A model and its settings."""

    storage: Storage
    arrays: Arrays
    method: Method = static()
    eps: float = static()
    """The precision in which the probabilities were given."""
    one_temperature: bool = static(default=False)
    """Whether the lanes are known to share their temperature."""

    @classmethod
    def of(cls, mdp: MDP, settings: Settings) -> Self:
        """Brings the arrays into line, and sets aside the members whose input is bad."""
        rank = len(checks.batch_shape(mdp.batch_shapes() | settings.batch_shapes()))
        dtype, method = settings.temperature.dtype, settings.method
        arrays: dict[str, Any] = {}
        valid = jnp.ones((1,) * rank, bool)
        for name, (x, rule, own) in inputs(mdp, settings).items():
            if x is not None:
                x = jnp.expand_dims(x, range(rank + own - x.ndim))
            if x is not None and rule is not checks.FLAG:
                # Every rule is an interval, and a NaN spoils both ends.
                entries = jnp.moveaxis(jax.lax.stop_gradient(x).reshape(*x.shape[:rank], -1), -1, 0)
                # Without the barrier, XLA would spend seconds folding this for a large constant.
                ends = extremes(jax.lax.optimization_barrier(entries))
                valid &= jnp.logical_and(*map(rule.accepts, ends))
                x = repair(rule.accepts(x), x.astype(dtype), jnp.asarray(rule.stand_in, dtype))
            arrays[name] = x
        if method.backup == "exact" and method.horizon is None:
            # This form exists at discount 1 alone, so it has no derivative in the discount.
            valid &= arrays["leak"] == 0
            leak = jax.lax.stop_gradient(arrays["leak"])
            arrays["temperature"] += nan_unless_zero(jnp.array(False), arrays["leak"] - leak)
            arrays |= {"discount": None, "leak": None}
        storage = Storage(mdp.layout, mdp.n_states, mdp.n_actions, schedule=mdp.schedule)
        eps = float(jnp.finfo(mdp.probability.dtype).eps)
        return cls(storage, Arrays(**arrays, valid=valid), method, eps)

    @property
    def batch_rank(self) -> int:
        """The number of batch axes."""
        return self.arrays.temperature.ndim
