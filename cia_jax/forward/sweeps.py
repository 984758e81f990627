"""One row of figures for each of many temperatures, in bounded memory."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from ..model.checks import as_array
from ..model.mdp import MDP
from ..numerics.devices import everywhere, fetched, spread_of
from ..numerics.records import is_staging, is_traced, record
from ..planning.arguments import batch_shape, require_room, settings_of, working_numbers
from ..planning.errors import raise_on_failure
from ..planning.problem import Settings
from ..planning.solution import Status
from ..planning.solve import plan_of
from .evaluation import Evaluation, evaluate

# Temperatures are solved in groups of about this many bytes. Sixteen lanes fill a vector register,
# so a group is never split below that unless it would be very large.
_GROUP_BYTES = 2**28
_LEAST_GROUP = 16
_MOST_GROUP = 1024


@record
class Sweep(Evaluation):
    """The figures of `evaluate`, each `[N, ...]`: N temperatures, then any other batch axes."""

    temperature: Array
    """`[N]`."""
    status: Array

    @property
    def converged(self) -> Array:
        """Whether each row has an answer."""
        return self.status == Status.CONVERGED


def sweep(
    mdp: MDP,
    temperatures: ArrayLike,
    *,
    throw: bool = True,
    progress: Callable[[int, int], None] | None = None,
    **plan_options: Any,
) -> Sweep:
    """Solves and evaluates a model at each temperature, a group at a time, keeping no plan.

    Args:
        mdp: the model, or a batch.
        temperatures: `[N]`.
        throw: as for `solve`.
        progress: called with the number of temperatures done and their total.
        plan_options: the other arguments of `solve`.
    """
    if np.ndim(temperatures) != 1:
        raise ValueError(f"temperatures has shape {np.shape(temperatures)}, but must be [N]")
    if "temperature" in plan_options:
        raise ValueError("sweep takes temperatures, and no temperature")
    others = batch_shape(mdp, settings_of(mdp, **plan_options))
    spread = spread_of(temperatures)
    column = as_array("temperatures", temperatures)
    column = (column if is_traced(column) else fetched(column)).reshape(-1, *(1,) * len(others))
    # Python numbers have no say in the precision.
    plain = isinstance(temperatures, list | tuple | range) and not is_traced(temperatures)
    settings = settings_of(mdp, temperature=column.tolist() if plain else column, **plan_options)
    temperature, count = settings.temperature, len(column)
    devices, numbers = 1 if spread is None else spread.num_devices, _numbers(mdp, settings)
    each = math.prod(others) * numbers * temperature.dtype.itemsize
    size = devices * _group_size(each, -(-count // devices))
    require_room(mdp, settings, numbers, "a sweep", (size, *others))

    # The last group is filled up with repeats, so that all groups share one compilation.
    order = np.minimum(np.arange(-(-count // size) * size), count - 1).reshape(-1, size)
    if is_traced((mdp, settings)) or is_staging():
        groups = everywhere(temperature)[order]
        figures = lax.map(jax.checkpoint(lambda t: _figures(mdp, settings, t)), groups)
        rows = [x.reshape(-1, *others)[:count] for x in figures]
        return Sweep(rows[0], rows[1], rows[2], temperature.ravel(), rows[3])
    done, known = [], np.asarray(temperature)
    rest = dataclasses.replace(settings, temperature=jax.device_put(known[:1]))
    for group in order:
        done.append(list(map(fetched, _figures(mdp, rest, jax.device_put(known[group], spread)))))
        if progress:
            progress(int(group[-1]) + 1, count)
    rows = jax.device_put([np.concatenate(parts)[:count] for parts in zip(*done, strict=True)])
    if throw:
        raise_on_failure(mdp, settings, rows[3])
    return Sweep(rows[0], rows[1], rows[2], jax.device_put(known.ravel()), rows[3])


def _numbers(mdp: MDP, settings: Settings) -> int:
    # Evaluating holds a second copy of the table, and a few numbers for each action.
    numbers = 2 * working_numbers(mdp, settings) + 4 * mdp.n_states * mdp.n_actions
    by_outcome = settings.method.backup == "exact" or settings.risk is not None
    return numbers + 2 * mdp.n_outcomes * by_outcome


def _group_size(bytes_each: int, count: int) -> int:
    size = max(_GROUP_BYTES // bytes_each, min(_LEAST_GROUP, 8 * _GROUP_BYTES // bytes_each), 1)
    return min(count, _MOST_GROUP, 2 ** int(math.log2(size)))


@jax.jit
def _figures(mdp: MDP, settings: Settings, temperature: Array) -> tuple[Array, ...]:
    plan = plan_of(mdp, dataclasses.replace(settings, temperature=temperature))
    figures = evaluate(plan)
    # A plan can converge and still take too many steps for its return to be resolved.
    lost = plan.converged & (jnp.isnan(figures.expected_return) | jnp.isnan(figures.entropy))
    status = jnp.where(lost, jnp.int32(Status.OUT_OF_PRECISION), plan.status)
    return figures.expected_return, figures.entropy, figures.believed_return, status
