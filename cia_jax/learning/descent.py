"""Optimisers that need only gradients: L-BFGS for many parameters, and any of optax's."""

import dataclasses
from collections import deque
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

from .objective import Objective, Point
from .sensitivity import filled, sensitivity

_MEMORY = 30
_WINDOW = 20
_HALVINGS = 40


def _negligible(objective: Objective, point: Point) -> float:
    """A gain too small to matter over a window of steps."""
    return float(max(1e-3 * objective.sample.nats[0], 1e-6 * abs(point.loss[0]), point.noise[0]))


def lbfgs(
    objective: Objective, point: Point, max_iterations: int, report: Callable[[Point], Any]
) -> tuple[Point, bool]:
    """The point reached, and whether the loss had stopped falling.

    Optax gives the directions. The line search is on the host, where it can back away from
    parameters with no finite solution and compare float32 losses that were summed in float64.
    """
    memory, size = None, np.zeros(point.x.size)

    def rounded(x: np.ndarray) -> np.ndarray:
        return objective.rounded(x[0])

    losses = deque([point.loss[0]], maxlen=_WINDOW + 1)
    for _ in range(max_iterations):
        if fresh := memory is None:
            # Optax sees each parameter in units of about one standard error.
            size = np.maximum(size, sensitivity(objective, point.x))
            origin, unit = point.x, filled(size) ** -0.5
            memory = _empty_memory(rounded(origin))
        uphill, memory = _newton_like_step(
            rounded(point.gradient * unit), memory, rounded((point.x - origin) / unit)
        )
        direction = -unit * np.asarray(uphill)
        # Where the loss is not convex, the remembered steps can point the wrong way.
        descends = point.gradient[0] @ direction < 0
        trial, blocked = _line_search(objective, point, direction) if descends else (None, False)
        if trial is None:
            if fresh:
                return point, not blocked
            memory = None
            continue
        point = trial
        report(point)
        losses.append(point.loss[0])
        if len(losses) > _WINDOW and losses[0] - losses[-1] <= _negligible(objective, point):
            return point, not blocked
    return point, False


@jax.jit
def _empty_memory(x: Any) -> Any:
    import optax  # Only here, since a fit by Newton's method need not wait for the import.

    return optax.scale_by_lbfgs(_MEMORY).init(x)


@jax.jit
def _newton_like_step(gradient: Any, memory: Any, x: Any) -> tuple[Any, Any]:
    """The gradient times the inverse Hessian that past steps imply, and the new memory."""
    import optax

    return optax.scale_by_lbfgs(_MEMORY).update(gradient, memory, x)


def _line_search(objective: Objective, point: Point, step: np.ndarray) -> tuple[Point | None, bool]:
    """Shortens a step that gains too little, and lengthens a timid one.

    The flag says whether the last step that was too long had no finite solution.
    """
    best, shortened, blocked = None, False, False
    for _ in range(_HALVINGS):
        trial, slope = objective.at(point.x + step), point.gradient[0] @ step
        if trial.loss[0] < (point.loss[0] + 1e-4 * slope if best is None else best.loss[0]):
            best = trial
            if shortened or trial.gradient[0] @ step > 0.9 * slope:
                break
            step = 4 * step
            continue
        # Where a gain is lost in rounding, the slope still shows it (Hager and Zhang).
        level = trial.loss[0] <= point.loss[0] + point.noise[0] / 16
        if best is None and level and abs(trial.gradient[0] @ step) < -0.9 * slope:
            return trial, False
        blocked = trial.loss[0] == np.inf
        if best is not None or -slope <= point.noise[0] / 16:
            break
        step, shortened = step / 2, True
    return best, bool(blocked)


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """A user's optax optimiser. It sees the loss per observation, and the user's pytree."""

    transformation: Any
    shaped: Callable[[Any], Any]
    """Turns a vector into that pytree."""

    def __post_init__(self) -> None:
        if not (hasattr(self.transformation, "init") and hasattr(self.transformation, "update")):
            raise ValueError("optimizer must be an optax optimiser, such as optax.adam(0.01)")

    def minimise(
        self,
        objective: Objective,
        point: Point,
        max_iterations: int,
        report: Callable[[Point], Any],
    ) -> Point:
        """The best point visited."""
        step_from, best, idle = self._stepper(objective, point), point, 0
        for _ in range(max_iterations):
            step = step_from(point)
            trials = (objective.at(point.x + step / 2**i) for i in range(_HALVINGS))
            trial = next((trial for trial in trials if np.isfinite(trial.loss).all()), None)
            if trial is None:
                break
            point = trial
            report(point)
            still = abs(point.loss.sum() - best.loss.sum()) <= max(point.noise.sum() / 16, 1e-9)
            best, idle = min(point, best, key=lambda p: p.loss.sum()), (idle + 1) * still
            if idle == 10 * _WINDOW:
                break
        return point if point.loss.sum() <= best.loss.sum() + point.noise.sum() else best

    def _stepper(self, objective: Objective, start: Point) -> Callable[[Point], np.ndarray]:
        """A function that gives the step from each point in turn, and keeps the state."""
        import optax

        optimizer = optax.with_extra_args_support(self.transformation)
        total, loss = float(objective.sample.count.sum()), objective.traceable()

        @jax.jit
        def update(state: Any, x: Any, gradient: Any, value: Any, loss: Callable) -> tuple:
            def value_fn(params: Any) -> Any:
                return loss(ravel_pytree(params)[0]).astype(x.dtype) / total

            params, grad = self.shaped(x), self.shaped(gradient)
            try:
                step, state = optimizer.update(
                    grad, state, params, value=value[0], grad=grad, value_fn=value_fn
                )
            except (AttributeError, TypeError, ValueError) as error:
                raise ValueError(
                    "this optimizer needs more than a fit can give it: the parameters as they are,"
                    " their gradient, value and value_fn. For one such as optax.lookahead, write"
                    f" your own loop around log_likelihood. It said: {error}"
                ) from error
            return ravel_pytree(step)[0], state

        state = optimizer.init(self.shaped(objective.rounded(start.x.ravel())))

        def step_from(point: Point) -> np.ndarray:
            nonlocal state
            given = point.x, point.gradient / total, point.loss.sum(keepdims=True) / total
            step, state = update(state, *(objective.rounded(x.ravel()) for x in given), loss)
            return np.asarray(step, float).reshape(point.x.shape)

        return step_from
