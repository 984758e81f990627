"""Newton's method in a trust region: the default for a few parameters, or many separate ones.

Measuring the Hessian costs as much as two or three gradients for each parameter. So it is measured
at the start, at the end and now and then, and in between it is updated from the gradients.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from .curvature import Curvature, measured
from .geometry import Geometry
from .objective import Objective, Point
from .verdict import Stop, Verdict

# After so many steps with no progress, a block is at the optimum if it is near, and else is stuck.
_IDLE_IF_NEAR, _IDLE_IF_STUCK = 3, 30


def newton(
    objective: Objective,
    found: Curvature,
    start: np.ndarray,
    max_iterations: int,
    report: Callable[[Point], None],
) -> Stop:
    """Minimises from a measured point. Each block has its own region."""
    sample, near, point = objective.sample, objective.near, found.point
    exact = np.maximum(1e-13 * sample.nats, sample.total * objective.eps**2)
    # If Hessians are cheap or iterations are few, each is a true Newton step.
    round_length = int(np.clip(max_iterations // 25, 1, 10 + 2 * point.x.shape[1]))
    round_length = 1 if objective.cheap_hessian else round_length
    radius = stride = np.sqrt(1 + sample.mean(np.abs(point.terms)[:, None])[:, 0])
    done, settled, blocked = np.zeros((3, sample.n_blocks), bool)
    idle, best_loss, least = np.zeros(sample.n_blocks), point.loss, np.full(len(done), np.inf)
    left, first = max_iterations, found

    while True:
        shape = Geometry.of(objective, found)
        decrement = shape.decrement(point.gradient)
        done |= (decrement <= np.where(settled, near, exact)) | (idle >= _IDLE_IF_STUCK)
        done |= ~found.sound
        # A Hessian that is too large to measure whole earns one round.
        if done.all() or not left or not (found.complete or found is first):
            break
        active, settled = ~done, decrement <= near
        noise = point.noise + 2 * found.rounding(objective)
        for _ in range(min(round_length, left)):
            move, expected = shape.step(point.gradient, radius)
            move, left = move * active[:, None], left - 1
            trial = objective.at(point.x + shape.in_parameters(move))
            accepted, new_radius = resized(radius, move, expected, point.loss - trial.loss + noise)
            accepted, radius = accepted & active, np.where(active, new_radius, radius)
            stride = np.where(accepted, np.linalg.norm(move, axis=1), stride)
            blocked = (trial.loss == np.inf) | (blocked & (expected < decrement / 4))
            change = np.where(accepted[:, None], trial.gradient, point.gradient) - point.gradient
            shape = shape.updated(move * accepted[:, None], change)
            point = _merged(sample.block, accepted, trial, point)
            report(point)

            decrement = shape.decrement(point.gradient)
            gained = point.loss < best_loss - point.noise / 16 - near / 100
            best_loss, closer = np.where(gained, point.loss, best_loss), decrement < least / 4
            least, idle = np.where(closer, decrement, least), (idle + active) * ~(gained | closer)
            resting = decrement <= np.where(idle >= _IDLE_IF_NEAR, near, exact)
            settled |= resting
            active &= ~resting & (idle < _IDLE_IF_STUCK)
            if not active.any():
                break
        if point is not found.point:
            # A region that an outdated Hessian made small says nothing of the new one.
            found, radius = measured(objective, point, start), np.maximum(radius, stride)
    reasons = [
        Verdict.EDGE if edge else Verdict.STALLED if stuck else Verdict.OUT_OF_ITERATIONS
        for edge, stuck in zip(blocked, done, strict=True)
    ]
    return Stop(found, shape, reasons)


def resized(
    radius: np.ndarray, move: np.ndarray, expected: np.ndarray, gain: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Whether to accept a move that may have gained so much, and the region after it."""
    length = np.linalg.norm(move, axis=1)
    accepted = gain >= 0.05 * expected
    radius = np.where(gain > 0.7 * expected, np.maximum(radius, 3 * length), radius)
    radius = np.where(accepted, np.where(gain < 0.2 * expected, length / 2, radius), length / 4)
    return accepted, np.maximum(radius, 1e-20)


def _merged(block: np.ndarray, accepted: np.ndarray, new: Point, old: Point) -> Point:
    """`new` in the accepted blocks and `old` in the others."""
    if accepted.all() or not accepted.any():
        return new if accepted.all() else old
    pairs: Any = zip(Point._fields[:-1], new, old, strict=False)  # The slopes are left out.
    masks = {"terms": accepted[block]}
    merged: Any = {name: np.where(masks.get(name, accepted), a.T, b.T).T for name, a, b in pairs}
    return Point(**merged)
