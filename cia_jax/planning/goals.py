"""Many goals in one undiscounted model, from one factorisation.

The exact backup, and the soft one under deterministic dynamics, is linear in `z = exp(V/β)`:
`z = M z + b`. Goals differ only in b. This is tried first, and its answer is kept only if every
entry passes a check: z can underflow, and members that look alike may not share their M.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..model import checks
from ..model.mdp import MDP
from ..model.ordering import blocks_of_neighbours
from ..model.storage import Actions
from ..model.transitions import Transitions
from ..numerics.banded import Banded
from ..numerics.devices import everywhere
from ..numerics.fixpoint import settle_within
from ..numerics.pieces import each, total
from ..numerics.primitives import anywhere, flip
from ..numerics.softmax import finite_part
from .backup import Backup
from .lanes import over_lanes
from .newton import TOLERANCE
from .problem import Problem, Settings
from .solution import Solution, Status

# Below these sizes sweeps are as quick, and above the last the factors are too large.
LEAST_GOALS = 16
LEAST_STATES = 256
_MOST_STATES = 2**16

# The general solver takes several times as long to compile. A caller on the host can leave it out
# by tracing under `alone(True)`, and look for this status instead.
alone = jax.make_user_context(False)
DECLINED = -1


def ordering(mdp: MDP, settings: Settings, batch: tuple[int, ...]) -> np.ndarray | None:
    """The order in which to eliminate the states, if this is a problem of many goals."""
    shapes, layout = mdp.batch_shapes() | settings.batch_shapes(), mdp.layout
    shared = ("probability", "terminated", "terminal", "temperature", "discount")
    if (
        layout is None
        or not settings.method.undiscounted
        or settings.risk is not None
        or math.prod(batch) < LEAST_GOALS
        or not LEAST_STATES <= mdp.n_states <= _MOST_STATES
        or any(shapes.get(name) for name in shared)
        or not checks.is_known((layout, mdp.terminal, mdp.terminated, settings.discount))
    ):
        return None
    certain = all(len(block) == 1 for block in layout.next_state) and checks.is_known(
        mdp.probability
    )
    return blocks_of_neighbours(mdp) if certain or settings.method.backup == "exact" else None


class _Equation(NamedTuple):
    """`z = M z + b`, with M as a gain for each action times a weight for each outcome."""

    gain: Actions
    outcomes: Transitions
    going: Array
    b: Array
    peak: Array
    """`[L]`: the value that z = 1 stands for."""
    representable: Array

    @classmethod
    def of(cls, problem: Problem) -> Self:
        given = problem.arrays
        bare = dataclasses.replace(
            problem,
            arrays=dataclasses.replace(given, terminal_value=None),
            method=dataclasses.replace(problem.method, backup="exact"),
        )
        backup, temperature = Backup.of(bare), given.temperature[:1]
        cold, tiny = temperature == 0, jnp.finfo(temperature.dtype).tiny
        representable = ~cold & given.valid

        def exp(x: Array, least: float) -> Array:
            nonlocal representable
            log = finite_part(x) / jnp.where(cold, 1, temperature)
            representable &= (jnp.abs(log) < -least * math.log(tiny)).all()
            return jnp.where(x == -jnp.inf, 0, jnp.exp(log))

        going, outcomes = ~backup.terminal, backup.transitions
        gain = [
            going * exp(r, 0.1) / (1 if backup.count is None else backup.count)
            for r in backup.reward
        ]
        gain = gain if backup.weight is None else each(jnp.multiply, gain, backup.weight)
        if backup.payoff is not None:
            weights = jax.tree.map(
                lambda p, r: p * exp(r, 0.1), outcomes.probability, backup.payoff
            )
            outcomes = outcomes.reweighted(weights, outcomes.excess)
        last = backup.terminal_value if given.terminal_value is None else flip(given.terminal_value)
        peak = lax.stop_gradient(finite_part(last.max(0)))
        last = exp(last - peak, 0.7) + backup.zeros
        equation = cls(gain, outcomes, going, jnp.where(going, 0, last), peak, representable)
        b = equation.b + equation._step(outcomes, equation.b)
        if outcomes.terminated is not None:
            b += equation._step(outcomes.endings(), last)
        return equation._replace(b=b)

    def _step(self, outcomes: Transitions, z: Array) -> Array:
        return total(each(jnp.multiply, self.gain, outcomes.pull(z)))

    def product(self, z: Array) -> Array:
        """`M z`."""
        return self._step(self.outcomes, jnp.where(self.going, z, 0))


def solve(
    problem: Problem, order: Array, otherwise: Callable[[Problem], Solution] | None
) -> Solution:
    """The solution by factorisation if that can be vouched for, and `otherwise(problem)` if not."""

    def factorise(problem: Problem) -> Banded:
        product, dtype = _Equation.of(problem).product, problem.arrays.temperature.dtype
        return Banded.of(product, order, problem.storage.n_states, dtype)

    frozen = lax.stop_gradient(problem)
    first = jax.tree.map(lambda x: everywhere(x)[(0,) * problem.batch_rank][None], frozen.arrays)
    storage = dataclasses.replace(problem.storage, unrolled=True)
    factors = factorise(dataclasses.replace(frozen, storage=storage, arrays=first))
    status, error, decided = over_lanes(_verdict, frozen, shared=factors)

    def values(problem: Problem, status: Array, error: Array, factors: Banded) -> Solution:
        ok, equation = status == Status.CONVERGED, _Equation.of(problem)
        z = lax.custom_linear_solve(
            lambda z: z - equation.product(z),
            jnp.where(ok, equation.b, 0),
            solve=lambda _, b: jnp.where(ok, factors.solve(b), 0),
            transpose_solve=lambda _, b: jnp.where(ok, factors.solve(b, transposed=True), 0),
        )
        # Derivatives are taken of z / z₀, which is 1, since powers of 1 / z would overflow.
        z0 = lax.stop_gradient(jnp.where(z > 0, z, 1))
        log = jnp.log(z0) + jnp.log(jnp.where(z > 0, z * (1 / z0), 1))
        value = flip(equation.peak + problem.arrays.temperature * log)
        offset = lax.stop_gradient(value)
        relative = jnp.where(flip((z > 0) | ~ok), value - offset, -jnp.inf)
        zero = jnp.zeros_like(offset)
        return Solution(
            offset,
            relative,
            status,
            zero[:, :1],
            jnp.ones_like(status),
            error,
            zero,
            jnp.zeros_like(ok),
        )

    if otherwise is None:
        return over_lanes(
            values, problem, jnp.where(decided, status, DECLINED), error, shared=factors
        )
    return lax.cond(
        anywhere(~decided),
        jax.checkpoint(otherwise),
        lambda problem: over_lanes(values, problem, status, error, shared=factors),
        problem,
    )


def _verdict(problem: Problem, factors: Banded) -> tuple[Array, Array, Array]:
    """Each lane's status and error bound, and whether they can be relied on."""
    equation, temperature = _Equation.of(problem), problem.arrays.temperature
    limits = jnp.finfo(temperature.dtype)
    # The sum over all paths is positive and finite exactly when every loop loses. Where it comes
    # out negative instead, those states are a set that keeps gaining.
    paths = factors.solve(jnp.ones_like(equation.b[:, :1]))
    loses = ((paths > 0) & (equation.product(paths) < paths * (1 - 64 * limits.eps))).all(0)
    # A singular block leaves no such sum, and a few powers of M stand in for it.
    ones = jnp.ones_like(equation.product(paths))
    powers = lax.fori_loop(0, 16, lambda _, u: (u := u + equation.product(u)) / u.max(0), ones)
    growing, settled = settle_within(
        lambda u: jnp.where(equation.product(u) >= u * (1 + 64 * limits.eps), u, 0),
        jnp.where(jnp.isfinite(paths).all(), jnp.maximum(-paths, 0), powers),
        64,
    )
    gains = settled & (growing > 0).any(0)

    z = factors.solve(equation.b)
    scale = jnp.where(z > 0, z, 1)
    left = jnp.abs(equation.product(z) + equation.b - z)
    sound = jnp.where(z == 0, left == 0, z > limits.tiny**0.75).all(0)
    doubt = jnp.maximum(left / scale, limits.eps).max(0) * (factors.solve(z) / scale).max(0)
    size = jnp.maximum(jnp.maximum(jnp.log(scale.max(0)), -jnp.log(scale.min(0))), 1)
    converged = (
        loses & sound & (doubt <= (problem.method.tolerance or TOLERANCE[limits.dtype.name]) * size)
    )
    status = jnp.where(converged, Status.CONVERGED, Status.NO_FINITE_SOLUTION).astype(jnp.int32)
    return (
        status,
        jnp.where(converged, temperature * doubt, jnp.inf),
        equation.representable & (converged | gains),
    )
