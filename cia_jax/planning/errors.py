"""Turning a failed member's status into an exception."""

import numpy as np
from jax import Array

from ..model import checks
from ..model.mdp import MDP
from ..numerics.devices import fetched
from ..numerics.unstable import is_traced
from .options import Options
from .solution import ConvergenceError, Status


def raise_on_failure(
    mdp: MDP, options: Options, status: Array, error_bound: Array | None = None
) -> None:
    """Raises for the first member that failed, unless `status` is still being traced."""
    if is_traced(status) or not (codes := fetched(status)).any():
        return
    index = checks.first(codes != 0)
    code = Status(codes[index])
    if code == Status.BAD_INPUT:
        # The arrays were traced when they were given, so this is the first chance to check them.
        arrays = checks.batched_fields(mdp) | checks.batched_fields(options)
        for name, (x, rule, own) in arrays.items():
            checks.require(name.removeprefix("given_"), fetched(x), rule, ["index"] * own)
    where = ""
    if codes.ndim:
        temperature = np.broadcast_to(fetched(options.temperature), codes.shape)[index]
        where = f" with temperature {temperature:.4g}"
        if codes.size > 1:
            count, first = np.count_nonzero(codes), tuple(map(int, index))
            where = f" for {count} of {codes.size} members, first at {first}{where}"
    bound = np.inf if error_bound is None else fetched(error_bound)[index]
    reached = f" The error is at most {bound:.2g}." if np.isfinite(bound) else ""
    if code == Status.NO_FINITE_SOLUTION:
        remedy = ", the uniform prior" if options.prior == "counting" else ""
        message = (
            f"no finite solution{where}: some states gain more the longer an episode lasts, so"
            f" their values grow without limit. Use a horizon, a discount below 1{remedy}, a lower"
            " temperature or a cost on each step."
        )
    elif code == Status.OUT_OF_ITERATIONS and not _discount_is_lost(options):
        message = (
            f"out of iterations{where}: {options.max_iterations:,} backups did not converge."
            f"{reached} Raise max_iterations, or use a horizon or a lower discount."
        )
    else:
        dtype = options.temperature.dtype
        remedy = "a horizon or a lower discount" if options.horizon is None else "smaller rewards"
        if dtype == np.float32:
            remedy = f"float64 (JAX_ENABLE_X64=1), {remedy}"
        message = (
            f"out of precision{where}: {dtype} cannot resolve the values.{reached} Use {remedy}."
        )
    raise ConvergenceError(message, code)


def _discount_is_lost(options: Options) -> bool:
    """Whether a discount below 1 was rounded to 1."""
    if options.discount is None or options.exit_probability is None:
        return False
    return bool(((fetched(options.discount) == 1) & (fetched(options.exit_probability) > 0)).any())
