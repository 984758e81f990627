"""A model and a plan's options, in the form that kernels take."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from ..model import checks
from ..model.mdp import MDP
from ..model.rows import Rows
from ..model.storage import Storage
from ..numerics.failure import nan_unless_zero, repair
from ..numerics.records import record, static
from ..numerics.reductions import extremes
from ..numerics.tables import widened
from .options import Options, batch_shape


@record
class Problem:
    """Its arrays have one float type and one number of batch axes, each of length 1 or full."""

    storage: Storage
    mdp: MDP
    """The model's numbers. Its index tables have moved to `storage`."""
    options: Options
    valid: Array
    """False where traced input was bad. Harmless numbers stand in, so that no NaN spreads."""
    eps: float = static()
    """The precision in which the probabilities were given."""
    one_temperature: bool = static(default=False)
    """Whether the lanes are known to share their temperature."""

    @classmethod
    def of(cls, mdp: MDP, options: Options) -> Self:
        """Brings the arrays into line, and sets aside the members whose input is bad."""
        rank, dtype = len(batch_shape(mdp, options)), options.temperature.dtype
        numbers = dataclasses.replace(mdp, layout=None, schedule=None, given_initial=mdp.initial)
        numbers, sound = _screened(numbers, rank, dtype)
        options, valid = _screened(options, rank, dtype)
        if options.backup == "exact" and options.horizon is None:
            # This form exists at discount 1 alone, so it has no derivative in the discount.
            exits = jax.lax.stop_gradient(options.exit_probability)
            spoiled = nan_unless_zero(jnp.array(False), options.exit_probability - exits)
            valid, temperature = valid & (exits == 0), options.temperature + spoiled
            options = dataclasses.replace(
                options, temperature=temperature, discount=None, exit_probability=None
            )
        eps = float(jnp.finfo(mdp.probability.dtype).eps)
        return cls(mdp.storage, numbers, options, valid & sound, eps)

    def at_rows(self, lane: Array, state: Array) -> Self:
        """The problem at a few rows `[R]` alone. See `model.rows`."""
        return self.stored_in(Rows.of(self.storage, lane, state))

    def vectorised(self) -> Self:
        """In a kernel: with the last lane repeated, up to a width that a CPU runs quickly.

        XLA takes lanes 8 at a time and the rest one by one, so 47 take twice as long as 48.
        """
        lanes, storage = self.n_lanes, self.storage
        if not (storage.unrolled and storage.gathers) or jax.default_backend() != "cpu":
            return self
        width = lanes + -lanes % (8 if lanes > 4 else 1 << (lanes - 1).bit_length())
        return jax.tree.map(lambda x: widened(x, width), self.stored_in(None)).stored_in(storage)

    def stored_in(self, storage: Any) -> Self:
        """With another storage. With None, every array that is left has batch axes."""
        return dataclasses.replace(self, storage=storage)

    @property
    def batch_rank(self) -> int:
        """The number of batch axes."""
        return self.options.temperature.ndim

    @property
    def n_lanes(self) -> int:
        """In a kernel, the number of lanes."""
        return len(self.options.temperature)

    @property
    def horizon(self) -> int:
        """The horizon of a problem that has one."""
        assert self.options.horizon is not None
        return self.options.horizon


def _screened(given: Any, rank: int, dtype: Any) -> tuple[Any, Array]:
    """A record with `rank` batch axes on each array, and the members whose entries are all good."""
    arrays, valid = {}, jnp.ones((1,) * rank, bool)
    for name, (x, rule, own) in checks.batched_fields(given).items():
        x = jnp.expand_dims(x, range(rank + own - x.ndim))
        if rule is not checks.FLAG:
            # Every rule is an interval, and a NaN spoils both ends.
            entries = jnp.moveaxis(jax.lax.stop_gradient(x).reshape(*x.shape[:rank], -1), -1, 0)
            # Without the barrier, XLA would spend seconds folding this for a large constant.
            ends = extremes(jax.lax.optimization_barrier(entries))
            valid &= jnp.logical_and(*map(rule.accepts, ends))
            x = repair(rule.accepts(x), x.astype(dtype), jnp.asarray(rule.stand_in, dtype))
        arrays[name] = x
    return dataclasses.replace(given, **arrays), valid
