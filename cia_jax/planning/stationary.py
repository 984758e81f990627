"""The fixed point of the backup, for plans with no horizon, and its derivative.

Each round takes a Newton step, which is soft policy iteration, and then some plain sweeps. Newton
ends in a few rounds whatever the discount. The sweeps always converge, and their number grows
whenever a round gains too little. Values are a high and a low float, with the backup centred on
the high one, so that float32 resolves a reward of 0.001 under a value of 100,000.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..numerics import linear
from ..numerics.failure import nan_unless_zero
from ..numerics.primitives import anywhere, tangent_of
from ..numerics.softmax import finite_part
from . import endless
from .backup import Backup, Choice
from .chain import Chain
from .problem import Method, Problem
from .residual import Residual, residual
from .solution import Solution, Status
from .sums import System

TOLERANCE = {"float32": 1e-5, "float64": 1e-9}
LOOSEST_TOLERANCE = 1e-3
# Past its tolerance, a solve goes on for this many rounds towards the rounding of each value. That
# costs little, and makes the policy right where values are tiny or share a large offset.
POLISHING_ROUNDS = 3
_RUNNING = -1


class _Lanes(NamedTuple):
    """The state of each lane. It freezes when the lane's status is set."""

    offset: Array
    relative: Array
    status: Array
    iterations: Array
    error: Array
    tie: Array
    endless: Array
    steps: Array
    """The expected number of discounted steps, when last measured."""
    least: Array
    """The smallest residual so far."""
    polished: Array
    survey: endless.Survey


def solve(problem: Problem) -> Solution:
    """Iterates until every lane has converged or failed."""
    backup, method = Backup.of(problem), problem.method
    zeros, none = backup.zeros, backup.zeros != 0
    dead = none if method.undiscounted else endless.ruined(backup, none)
    zero, count = zeros[0], zeros[0].astype(jnp.int32)
    start = _Lanes(
        offset=zeros,
        relative=jnp.where(
            backup.terminal, backup.terminal_value, jnp.where(dead, -jnp.inf, zeros)
        ),
        status=count + jnp.where(problem.arrays.valid, _RUNNING, jnp.int32(Status.BAD_INPUT)),
        iterations=count,
        error=zero + jnp.inf,
        tie=zeros,
        endless=none[0],
        steps=zero + 1,
        least=zero + jnp.inf,
        polished=count,
        survey=endless.Survey(dead, none, none[0], none[0]),
    )

    def advance(state: tuple[_Lanes, Array]) -> tuple[_Lanes, Array]:
        lanes, sweeps = state
        running = lanes.status == _RUNNING
        new = _round(backup, method, lanes, sweeps)
        slow = anywhere((new.status == _RUNNING) & running & (new.least > lanes.least / 4))
        new = jax.tree.map(lambda new, old: jnp.where(running, new, old), new, lanes)
        return new, jnp.minimum(
            jnp.where(slow, sweeps + 1 + sweeps // 3, sweeps), method.max_iterations // 4 + 1
        )

    sweeps = jnp.int32(1 if len(zeros) <= linear.DIRECT_STATES else 4)
    end, _ = lax.while_loop(lambda s: anywhere(s[0].status == _RUNNING), advance, (start, sweeps))
    ok = end.status == Status.CONVERGED
    return Solution(
        offset=jnp.where(ok, end.offset, 0).T,
        relative=jnp.where(ok, end.relative, 0).T,
        status=end.status,
        level=zero[:, None],
        iterations=end.iterations,
        error_bound=end.error,
        tie=jnp.where(ok, end.tie, 0).T,
        endless=ok & end.endless if method.undiscounted else None,
    )


def _round(backup: Backup, method: Method, lanes: _Lanes, sweeps: Array) -> _Lanes:
    survey, relative = lanes.survey, lanes.relative
    if method.undiscounted:
        dead = relative == -jnp.inf
        stale = (lanes.iterations == 0) | (dead != survey.dead).any(0)
        stale = anywhere(stale & (lanes.status == _RUNNING))
        survey, guess = lax.cond(
            stale, lambda: endless.survey(backup, dead), lambda: (survey, relative)
        )
        relative = jnp.where(
            survey.dead, -jnp.inf, jnp.where(lanes.iterations == 0, guess, relative)
        )
    offset, relative = _two_sum(lanes.offset, relative)
    centred = backup.centred(offset)
    now = residual(backup, centred, offset, relative)
    idle = jnp.zeros_like(survey.dead)
    if method.undiscounted:
        # Where an episode never ends and nothing changes, the value stays where the sweeps left it.
        still = (jnp.abs(now.change) <= 4 * _rounding(now)) & (survey.trapped | survey.lingers)
        idle = ~now.chain.leading_to(~still | (now.chain.leak > 0))
        now = now._replace(chain=now.chain.stopped(idle), change=jnp.where(idle, 0, now.change))

    progress = _Progress.of(now, method, lanes)
    step, trusted, error = _newton(
        now, progress, survey.lingers, lanes.status == _RUNNING, sweeps, _greedy(backup, method)
    )
    status = progress.status(error)
    doomed = survey.dead
    if method.undiscounted:
        # Sweeps alone can swing for ever on a cycle. The Newton step evens that out, trusted or not.
        probe = jnp.where(trusted, relative, relative + step)
        grows, doomed = _infinite(centred, now, survey, probe, 4 + sweeps // 4)
        status = jnp.where(
            grows, Status.NO_FINITE_SOLUTION, jnp.where(doomed.any(0), _RUNNING, status)
        )
    iterations = lanes.iterations + 1
    late = (status == _RUNNING) & (iterations >= method.max_iterations)
    status = jnp.where(late, Status.OUT_OF_ITERATIONS, status).astype(jnp.int32)

    going = (status == _RUNNING) & (lanes.status == _RUNNING)
    sweeps = jnp.where(anywhere(going), sweeps, 0)
    moved = relative + jnp.where(trusted, step, 0)
    moved = lax.fori_loop(0, sweeps, lambda _, x: centred.sweep(x, precise=True), moved)
    measured = error / progress.doubt
    steps = jnp.where(progress.finishing & jnp.isfinite(measured), measured, progress.steps)
    return _Lanes(
        offset=offset,
        relative=jnp.where(going, jnp.where(doomed, -jnp.inf, moved), relative),
        status=status,
        iterations=iterations + jnp.where(going, sweeps, 0),
        error=error,
        # Errors in neighbouring values mostly cancel, so ties are far closer than the bound.
        tie=2 * (2 + jnp.sqrt(steps)) * jnp.maximum(jnp.abs(now.change), _rounding(now)),
        endless=idle.any(0),
        steps=steps,
        least=jnp.minimum(lanes.least, jnp.abs(now.change).max(0)),
        polished=jnp.where(progress.close, lanes.polished + 1, 0),
        survey=survey,
    )


def _greedy(backup: Backup, method: Method) -> Array | None:
    """Whether Newton may follow one best action a state, or None if that could not pay."""
    storage = backup.transitions.storage
    pays = storage.by_term and storage.n_actions > 1 and len(backup.temperature) == 1
    return backup.temperature == 0 if pays and not method.undiscounted else None


def _two_sum(offset: Array, relative: Array) -> tuple[Array, Array]:
    """The same sum, with all that fits in the offset. A value of −inf has offset 0."""
    dead, low = relative == -jnp.inf, finite_part(relative)
    high = offset + low
    part = high - offset
    low = (offset - (high - part)) + (low - part)
    return jnp.where(dead, 0, high), jnp.where(dead, -jnp.inf, low)


def _rounding(now: Residual) -> Array:
    """The rounding that reaches a state, from itself or from others."""
    return jnp.minimum(now.floor.max(0), jnp.finfo(now.size.dtype).eps * now.size)


class _Progress(NamedTuple):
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
    def of(cls, now: Residual, method: Method, lanes: _Lanes) -> "_Progress":
        dtype, change = now.size.dtype, jnp.abs(now.change)
        tolerance = method.tolerance or TOLERANCE[dtype.name]
        worst, floor, size = change.max(0), now.floor.max(0), now.size.max(0)
        doubt = jnp.maximum(worst, floor)
        settled = (worst <= 4 * floor) | ((worst <= 256 * floor) & (worst > lanes.least / 2))
        steps = jnp.maximum(lanes.steps, 1 / jnp.maximum(now.chain.leak.max(0), 1e-30))
        finishing = close = settled | (doubt * steps <= tolerance * size)
        if method.tolerance is None:
            fine = (change <= max(8, 1e-12 / float(jnp.finfo(dtype).eps)) * now.floor).all(0)
            finishing = close & (fine | (lanes.polished >= POLISHING_ROUNDS))
        return cls(doubt, size, tolerance, steps, settled, close, finishing)

    def status(self, error: Array) -> Array:
        allowed = jnp.where(self.settled, max(LOOSEST_TOLERANCE, self.tolerance), self.tolerance)
        converged = self.finishing & (error <= allowed * self.size)
        hopeless = (self.finishing & self.settled & (error < jnp.inf)) | ~(self.doubt < jnp.inf)
        status = jnp.where(hopeless, Status.OUT_OF_PRECISION, _RUNNING)
        return jnp.where(converged, Status.CONVERGED, status)


def _newton(
    now: Residual,
    progress: _Progress,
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


def _infinite(
    centred: Backup, now: Residual, survey: endless.Survey, probe: Array, limit: Array
) -> tuple[Array, Array]:
    """The lanes that are shown to grow for ever, and the states shown to fall for ever."""
    rounding = 8 * (now.floor + jnp.finfo(probe.dtype).eps * jnp.abs(finite_part(probe)).max(0))
    margin = jnp.maximum(rounding.max(0), jnp.finfo(probe.dtype).tiny)
    among = ~survey.dead & (centred.leak == 0)
    gaining = among & ((now.change > margin) | survey.lingers)
    grows = endless.rising(centred, probe, margin, gaining, limit).any(0)
    # A way out counts only if it leads to no state that is yet to be shown −inf.
    grows |= survey.creeps & ~(survey.trapped & (now.change < -rounding)).any(0)
    # To a cautious agent, a loop that it is likely but not sure to leave can be worth −inf too.
    losing = survey.trapped if centred.risk is None else survey.trapped | (centred.risk < 0)
    return grows, endless.falling(centred, probe, rounding, among & losing, limit)


class Policy(NamedTuple):
    """A solved plan with no horizon."""

    plain: Backup
    backup: Backup
    """The centred backup, of which `relative` is the fixed point."""
    relative: Array
    choice: Choice
    solution: Solution

    @classmethod
    def of(cls, backup: Backup, solution: Solution) -> "Policy":
        """Recovers the policy from the values."""
        assert solution.tie is not None
        centred, relative = _centred(backup, solution), solution.relative.T
        choice = centred.choose(centred.action_values(relative), solution.tie.T)
        return cls(backup, centred, relative, choice, solution)

    def chain(self, believed: bool) -> tuple[Chain, Array]:
        """The policy in the believed or the real dynamics, and the states that it never leaves.

        The chain is stopped at those, and throughout a lane that failed, so its sums are finite.
        """
        recurrent = self.for_ever(believed, Chain.recurrent)
        failed = self.solution.status != Status.CONVERGED
        return self.whole_chain(believed).stopped(recurrent | failed), recurrent

    def whole_chain(self, believed: bool) -> Chain:
        """The chain, even if it never ends."""
        dynamics = self.backup.believed(self.relative) if believed else self.plain.transitions
        return Chain.of(self.plain, dynamics, self.choice.policy)

    def for_ever(self, believed: bool, find: Callable[[Chain], Array]) -> Array:
        """The states that `find` flags, or none at no cost if every episode ends."""
        none = jnp.zeros(self.relative.shape, bool)
        if self.solution.endless is None:
            return none
        chain = lax.stop_gradient(self.whole_chain(believed))
        return lax.cond(anywhere(self.solution.endless), lambda: find(chain), lambda: none)


def tangent(
    primals: tuple, tangents: tuple, solution: Solution, budget: int
) -> tuple[Array, Array]:
    """The change in `relative` and `level`, by the implicit function theorem."""
    policy = Policy.of(primals[0], solution)

    def bound(backup: Backup) -> Array:
        return _centred(backup, solution).bound(policy.relative, policy.choice)

    chain, recurrent = policy.chain(believed=True)
    source = tangent_of(bound, primals[:1], tangents[:1])
    if solution.endless is not None:
        source = nan_unless_zero(~recurrent, source)
    system = System.of(chain)
    z = system.solve(source, budget)
    level = system.level(z)
    return (z - (system.share == 0) * level).T, level[:, None]


def _centred(backup: Backup, solution: Solution) -> Backup:
    assert solution.level is not None
    return backup.centred(solution.offset.T).centred(solution.level.T)
