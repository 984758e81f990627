"""What a fit minimises, with its derivatives, as functions of a NumPy array.

The parameters are held as `[B, n]`: B independent blocks, which one plan solves side by side. A
general fit is one block, and one temperature for each subject is many blocks of one parameter.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from ..model.memory import require_memory
from ..numerics.devices import everywhere, fetched
from ..numerics.programs import Program
from ..planning.plan import Plan
from .counts import Counts, counts_for
from .likelihood import at_situations, log_policy_in, weighted_total
from .parameters import Parameters


class Point(NamedTuple):
    """The objective at `x`. A block with no finite solution has a loss of +inf."""

    x: np.ndarray
    loss: np.ndarray
    """`[B]`: the penalty minus the log-likelihood."""
    noise: np.ndarray
    """`[B]`: the rounding in `loss`."""
    gradient: np.ndarray
    log_likelihood: np.ndarray
    log_policy: np.ndarray
    """`[R, A]`."""
    hessian: np.ndarray | None = None
    """`[B, n, n]`."""
    scores: np.ndarray | None = None
    """`[R, A, n]`: the derivatives of `log_policy` in the parameters of its block."""
    value_jacobian: np.ndarray | None = None
    """`[R, n]`: the derivatives of value over temperature. Scores are differences of these."""


@dataclasses.dataclass
class Objective:
    """A model of behaviour and the counts that it must explain."""

    program: Program
    """From the vector to the plan, and to the penalty or None."""
    parameters: Parameters
    counts: Counts
    block: np.ndarray
    """`[R]`: the block that each situation belongs to."""
    n_blocks: int
    penalised: bool
    eps: float

    @classmethod
    def of(
        cls,
        model: Callable[[Any], Plan],
        penalty: Callable[[Any], Any] | None,
        parameters: Parameters,
        demos: Any,
        groups: np.ndarray | None,
    ) -> Self:
        """`groups` gives the one parameter on which each task depends, if that is so."""
        if penalty is not None and not callable(penalty):
            raise ValueError("penalty must be a function, such as lambda w: 0.1 * (w**2).sum()")

        def both(vector: Array) -> tuple[Plan, Array | None]:
            params = parameters.shaped(parameters.values(vector))
            return model(params), None if penalty is None else jnp.asarray(penalty(params))

        size = len(parameters.names)
        like = jax.ShapeDtypeStruct((size,), parameters.dtype)
        program, (plan, cost) = Program.trace(both, like)
        counts = counts_for(plan, demos)
        if plan.batch_shape and "task" not in counts.where:
            raise ValueError(
                f"the plan has batch shape {plan.batch_shape}, so each choice needs a task to say"
                " which member made it"
            )
        if cost is not None and cost.shape:
            raise ValueError(f"penalty must return one number, not shape {cost.shape}")
        block = np.zeros(len(counts.times), int) if groups is None else groups[counts.where["task"]]
        eps = max(float(np.finfo(t).eps) for t in (parameters.dtype, plan.temperature.dtype))
        n_blocks = 1 if groups is None else size
        return cls(program, parameters, counts, block, n_blocks, cost is not None, eps)

    def by_block(self, x: np.ndarray) -> np.ndarray:
        """Sums one number for each situation."""
        return np.bincount(self.block, x, self.n_blocks)

    def gram(
        self, vectors: np.ndarray, weight: np.ndarray, block: np.ndarray | None = None
    ) -> np.ndarray:
        """`Σ weight · v vᵀ` in each block, for vectors `[R, m, n]` and weights `[R, m]`."""
        weighted = vectors * weight[..., None]
        if self.n_blocks == 1:
            return np.tensordot(weighted, vectors, ((0, 1), (0, 1)))[None]
        block = self.block if block is None else block
        return np.bincount(block, (weighted * vectors).sum((1, 2)), self.n_blocks)[:, None, None]

    def plan(self, x: np.ndarray) -> Plan:
        """The plan at `x`."""
        return _plan(self.program, self.parameters.rounded(x))

    def traceable(self) -> Callable[[Array], tuple[Array, Any]]:
        """The loss as a callable pytree, whose first result is the total."""
        return Partial(_loss, self.program, self.counts.where, self.counts.times)

    def slope(self, x: np.ndarray) -> Point:
        """The loss and its gradient."""
        return self._point(
            x, *jax.tree.map(fetched, _slope(self.traceable(), self.parameters.rounded(x)))
        )

    def gradient_for(self, x: np.ndarray, times: np.ndarray) -> np.ndarray:
        """`[n]`: the gradient if the counts were `times`, which may be negative."""
        loss = Partial(_loss, self.program, self.counts.where, times)
        return fetched(_slope(loss, self.parameters.rounded(x))[0]).astype(float)

    def curvature(self, x: np.ndarray) -> Point:
        """The loss with its first and second derivatives."""
        n, vector = x.shape[1], self.parameters.rounded(x)
        n_bytes = 8 * n * (4 * n + 3 * self.counts.times.size)
        require_memory(n_bytes, f"the curvature in {n:,} parameters")
        seeds = np.tile(np.eye(n, dtype=vector.dtype), len(x))
        results, tangents = jax.tree.map(fetched, _curvature(self.traceable(), vector, seeds))
        hessian, scores, value_jacobian = (tangent.astype(float) for tangent in tangents)
        point, hessian = self._point(x, *results), hessian.reshape(-1, n, n)
        scores = np.where(np.isfinite(point.log_policy)[..., None], scores, 0)
        sound = np.isfinite(hessian).all((1, 2)) & (
            self.by_block(~np.isfinite(scores).all((1, 2))) == 0
        )
        return point._replace(
            loss=np.where(sound, point.loss, np.inf),
            hessian=(np.nan_to_num(hessian) / 2) + (np.nan_to_num(hessian.mT) / 2),
            scores=scores,
            value_jacobian=value_jacobian,
        )

    def _point(self, x: np.ndarray, gradient: Any, log_policy: Any, _: Any, cost: Any) -> Point:
        # Summed here, in float64, so that float32 can still compare two nearby points.
        times, log_policy, cost = self.counts.times, log_policy.astype(float), float(cost or 0)
        terms = times * np.where(times > 0, log_policy, 0)
        log_likelihood = self.by_block(terms.sum(1))
        loss, gradient = cost - log_likelihood, gradient.astype(float).reshape(x.shape)
        loss = np.where(np.isfinite(loss) & np.isfinite(gradient).all(1), loss, np.inf)
        with np.errstate(over="ignore"):
            noise = (
                16 * self.eps * (np.sqrt(self.by_block(((times - terms) ** 2).sum(1))) + abs(cost))
            )
        x = self.parameters.rounded(x).astype(float).reshape(x.shape)
        return Point(x, loss, noise, gradient, log_likelihood, log_policy)


@jax.jit
def _plan(program: Program, vector: Array) -> Plan:
    return program(vector)[0]


def _loss(program: Program, where: dict, times: Array, vector: Array) -> tuple[Array, tuple]:
    plan, cost = program(vector)
    log_policy = log_policy_in(plan, where)
    temperature = jax.lax.stop_gradient(
        jnp.broadcast_to(everywhere(plan.temperature), plan.batch_shape)
    )
    message = plan.solution.relative
    if plan.solution.level is not None and plan.options.exit_probability is not None:
        # What all states share enters a score only by the part that each step discounts away.
        message += everywhere(plan.options.exit_probability)[..., None] * plan.solution.level
    message = at_situations(message[..., None], where)[:, 0]
    message /= temperature[where["task"]] if "task" in where else temperature
    total = -weighted_total(log_policy, times)
    return total if cost is None else total + cost, (log_policy, message, cost)


@jax.jit
def _slope(loss: Callable, vector: Array) -> tuple:
    gradient, rest = jax.grad(loss, has_aux=True)(vector)
    return gradient, *rest


@jax.jit
def _curvature(loss: Callable, vector: Array, seeds: Array) -> tuple:
    def slope(vector: Array) -> tuple:
        results = _slope(loss, vector)
        return results[:3], results

    # One direction at a time: side by side they need more memory, and run no faster.
    _, along, results = jax.linearize(slope, vector, has_aux=True)
    return results, jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), jax.lax.map(along, seeds))
