"""A plan's arrays on the host, in one shape whatever its horizon and batch."""

import math
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from .. import Plan


def at_step(plan: "Plan", field: str, step: int | None) -> np.ndarray:
    """`value`, `q` or `policy` as `[members, steps, S]` or `[members, steps, S, A]`.

    With a horizon, None means every step at which a choice is made. With none there is one step.
    """
    if plan.horizon is not None and step is not None and not 0 <= step < plan.horizon:
        raise ValueError(f"step must be from 0 to {plan.horizon - 1}, not {step}")
    array = np.asarray(getattr(plan, field))
    tail = array.shape[-1:] if field == "value" else array.shape[-2:]
    array = array.reshape(math.prod(plan.batch_shape), -1, *tail)
    if plan.horizon is None:
        return array
    return array[:, : plan.horizon] if step is None else array[:, step : step + 1]
