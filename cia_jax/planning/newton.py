"""One Newton step towards the stationary values, and when to stop taking them."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..numerics import linear
from ..numerics.primitives import anywhere
from .backup import Backup
from .problem import Method
from .residual import Residual
from .solution import Status
from .sums import System

TOLERANCE = {"float32": 1e-5, "float64": 1e-9}
LOOSEST_TOLERANCE = 1e-3
# Past its tolerance, a solve goes on for this many rounds towards the rounding of each value. That
# costs little, and makes the policy right where values are tiny or share a large offset.
POLISHING_ROUNDS = 3
RUNNING = -1


class Progress(NamedTuple):
    """How near each lane is to being done."""

    doubt: Array
    size: Array
    tolerance: float
    steps: Array
    settled: Array
    """Rounding allows no smaller residual."""
    close: Array
    finishing: Array

    @classmethod
    def of(
        cls, now: Residual, method: Method, steps: Array, least: Array, polished: Array
    ) -> "Progress":
        """From the residual, and from what earlier rounds measured."""
        dtype, change = now.size.dtype, jnp.abs(now.change)
        tolerance = method.tolerance or TOLERANCE[dtype.name]
        worst, floor, size = change.max(0), now.floor.max(0), now.size.max(0)
        doubt = jnp.maximum(worst, floor)
        settled = (worst <= 4 * floor) | ((worst <= 256 * floor) & (worst > least / 2))
        steps = jnp.maximum(steps, 1 / jnp.maximum(now.chain.leak.max(0), 1e-30))
        finishing = close = settled | (doubt * steps <= tolerance * size)
        if method.tolerance is None:
            fine = (change <= max(8, 1e-12 / float(jnp.finfo(dtype).eps)) * now.floor).all(0)
            finishing = close & (fine | (polished >= POLISHING_ROUNDS))
        return cls(doubt, size, tolerance, steps, settled, close, finishing)

    def status(self, error: Array) -> Array:
        """Each lane's status, given a bound on its error."""
        allowed = jnp.where(self.settled, max(LOOSEST_TOLERANCE, self.tolerance), self.tolerance)
        converged = self.finishing & (error <= allowed * self.size)
        hopeless = (self.finishing & self.settled & (error < jnp.inf)) | ~(self.doubt < jnp.inf)
        status = jnp.where(hopeless, Status.OUT_OF_PRECISION, RUNNING)
        return jnp.where(converged, Status.CONVERGED, status)


def newton_step(
    now: Residual,
    progress: Progress,
    lingers: Array,
    running: Array,
    sweeps: Array,
    greedy: Array | None,
) -> tuple[Array, Array, Array]:
    """The Newton step, whether it may be taken, and a bound on the error before it.

    A lane that is about to finish spends its linear solve on a closer bound instead of a step.
    """
    chain, doubt, eps = now.chain, progress.doubt, float(jnp.finfo(now.size.dtype).eps)
    least_leak = chain.leak.min(0)
    error = jnp.where(doubt == 0, 0, jnp.where(least_leak > 0, doubt / least_leak, jnp.inf))
    measuring = running & progress.finishing & (error > progress.tolerance * progress.size)
    stepping = running & ~progress.finishing

    # A policy may never end. Damping then keeps the step within a few times the values' size.
    worst = jnp.abs(now.change).max(0)
    damping = jnp.where(stepping & (least_leak <= 0) & (worst > 0), worst / (8 * progress.size), 0)
    # Among many fixed points, longer horizons choose the nearest. A step is sure not to pass it
    # only if all values are rising, and if the solve's error is taken off beforehand.
    rising = lingers & (now.change >= -4 * now.floor.max(0)).all(0)
    tolerance = jnp.where(measuring, 0.004, jnp.where(rising, eps**0.5, 0.02))
    b = now.change - jnp.where(
        rising & (len(now.change) > linear.DIRECT_STATES), tolerance * worst, 0
    )
    b = jnp.where(measuring, now.doubt + doubt / 100, jnp.where(stepping, b, 0))
    system = System.of(chain.stopped(jnp.minimum(damping, 0.5)))
    budget = 16 + 2 * sweeps
    if greedy is None:
        z, size = system.approximate(b, tolerance, budget)
    else:
        z, size = lax.cond(
            anywhere(~greedy | measuring),
            lambda: system.approximate(b, tolerance, budget),
            lambda: system.approximate_greedy(b, tolerance, budget),
        )
    x, left = system.whole(z), b - system.apply(z)

    missed = jnp.maximum((left - 8 * eps * size) / b, 0).max(0)
    sound = measuring & (missed < 0.75) & (x >= 0).all(0)
    error = jnp.minimum(error, jnp.where(sound, x.max(0) / (1 - missed), jnp.inf))
    finite = jnp.isfinite(x).all(0)
    safe = rising & (-left.min(0) <= tolerance * worst + 8 * eps * size)
    step = jnp.where(stepping & finite, jnp.where(safe, jnp.maximum(x, 0), x), 0)
    return step, ~lingers | safe, error


def follows_best(backup: Backup, method: Method) -> Array | None:
    """Whether Newton may follow one best action a state, or None if that could not pay."""
    storage = backup.transitions.storage
    pays = storage.by_term and storage.n_actions > 1 and len(backup.temperature) == 1
    return backup.temperature == 0 if pays and not method.undiscounted else None
