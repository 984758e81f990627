"""Policy iteration where episodes must end by themselves, or nearly so.

With no discount the backup can have many fixed points, and the right one is earned by a policy that
ends. Newton steps are damped, so that one that never ends does no harm. The host surveys the graph
for a start, and looks into loops. A lane is done once its residual is rounding and its policy's
expected number of steps has been bounded, which proves that it ends.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..numerics.fixpoint import settle
from ..numerics.host import on_host
from ..numerics.primitives import anywhere
from . import linear, loops
from . import policy_iteration as newton
from .backup import Backup
from .outcome_graph import Tables, by_pair, by_slot
from .policy_iteration import RUNNING, Lanes, Pace, Progress
from .problem import Method, Problem
from .residual import Residual, copied, precision
from .solution import Solution, Status
from .survey import Survey, survey

# A lane has not been surveyed, asks to be, is in its probe, asks again after that, or has been.
_BLIND, _ASKING, _PROBING, _PROBED, _SURVEYED = range(5)
# Where a survey costs more than a solve, it waits until this many rounds have not been enough.
_BLIND_ROUNDS = 16
# A damped step moves no value by much more than this many times the largest.
_LONGEST_STEP = 8
_MOST_REPAIRS = 256
# Past this, a closer bound is worth a linear solve.
_MOST_STEPS_FROM_COSTS = 4e6
# A look at the loops costs about this many sweeps.
_INSPECTION = 200


class _State(NamedTuple):
    lanes: Lanes
    pace: Pace
    rounds: Array
    phase: Array
    repairs: Array
    """`[L]`: how often the policy was found not to end."""
    may_rest: Array
    resting: Array
    solved: Array
    free_loops: Array


def solve(problem: Problem) -> Solution:
    """Iterates until every lane has converged or failed."""
    backup, method = Backup.of(problem), problem.method
    lanes, none = Lanes.first(backup, problem), backup.zeros != 0
    hopeful = method.linear == "dense" or problem.storage.layout is None
    phase = lanes.stalls + jnp.where(hopeful | (backup.leak > 0), _BLIND, _ASKING)
    start = _State(
        lanes, Pace.first(), jnp.int32(0), phase, lanes.stalls, none, none, none[0], none[0]
    )

    def advance(state: _State) -> _State:
        asking = (state.phase == _ASKING) | (state.phase == _PROBED)
        asking &= state.lanes.status == RUNNING
        restart = functools.partial(_restarted, backup, method, asking)
        return _round(backup, method, lax.cond(anywhere(asking), restart, lambda s: s, state))

    end = lax.while_loop(lambda s: anywhere(s.lanes.status == RUNNING), advance, start)
    resting = end.resting & (end.lanes.status == Status.CONVERGED)
    patience = jnp.broadcast_to(end.pace.effort.patience, phase.shape)
    return end.lanes.solution(resting=resting.T, patience=patience)


def _restarted(backup: Backup, method: Method, asking: Array, state: _State) -> _State:
    """The lanes that ask start again from the host's survey."""
    values, flags = backup.zeros.T, asking
    found = on_host(
        functools.partial(survey, backup.exact, method.can_rest),
        Survey(values, values, state.may_rest.T, flags, flags, flags, state.pace.effort.patience),
        Tables.of(backup),
        asking,
        state.phase == _ASKING,
    )
    lanes = Lanes.at_zero(backup, asking)._replace(
        offset=found.offset.T,
        relative=found.relative.T,
        iterations=state.lanes.iterations,
        # Sums along equal paths differ by the host's own rounding.
        tie=found.solved * 2**-46 * jnp.abs(found.offset.T),
    )
    new = state._replace(
        lanes=lanes,
        phase=jnp.where(found.probing, _PROBING, _SURVEYED).astype(state.phase.dtype),
        repairs=lanes.stalls,
        may_rest=found.may_rest.T,
        solved=found.solved,
        free_loops=found.free_loops,
    )
    new = jax.tree.map(lambda x, y: jnp.where(asking, x, y) if x.ndim else y, new, state)
    effort = new.pace.effort._replace(patience=jnp.fmin(found.patience, new.pace.effort.patience))
    return new._replace(pace=new.pace._replace(effort=effort))


def _round(backup: Backup, method: Method, state: _State) -> _State:
    lanes, pace = state.lanes, state.pace
    running, discounted = lanes.status == RUNNING, backup.leak > 0
    prec = precision(lanes.tie.dtype)
    blur = prec * state.free_loops * copied(lanes.offset, lanes.relative)
    blur = jnp.where(blur > backup.temperature, blur, 0)
    lanes = lanes._replace(tie=jnp.where(running, jnp.maximum(lanes.tie, blur), lanes.tie))
    now, resting, rest_gap = _residual(backup, lanes, state.may_rest)
    leeway = (
        prec
        * (state.repairs >= 24)
        * jnp.minimum(2.0 ** (state.repairs / 2 - 24), 16).astype(blur.dtype)
    )
    progress = Progress.of(now, lanes, backup, method, state.free_loops, leeway)
    settled = running & (progress.settled | state.solved)
    steps = jnp.where(discounted, 1 / backup.leak, _steps_from_costs(now, lanes))
    steps = jnp.where(state.solved, jnp.minimum(steps, len(resting)), steps)
    measuring, stepping = settled & (steps == jnp.inf), running & ~settled & ~progress.broken

    change, size = progress.source, jnp.maximum(jnp.abs(lanes.offset), now.terms).max(0)
    damping = jnp.where(stepping & ~discounted, jnp.abs(change) / (_LONGEST_STEP * size), 0)
    step = linear.inverse(now.chain.stopped(damping), method.linear)(
        jnp.where(measuring, 1, jnp.where(stepping, change, 0)),
        jnp.where(measuring, 1, progress.goal) / 4,
        jnp.where(measuring, 0, progress.forcing),
        pace.allowance(stepping & progress.slow & lanes.finished),
        pace.effort,
        False,
    )
    longest = jnp.abs(step.x).max(0)
    measured = measuring & _bounds_steps(now, step)
    steps = jnp.where(measuring, 2 * longest, steps)

    # Values that creep up for ever have a residual of about the temperature over the steps.
    creeping = (backup.temperature > 0) & (steps * now.doubt.max(0) > backup.temperature / 8)
    unsure = measuring & (~measured | creeping)
    overdue = (state.rounds >= 8) & (state.rounds & (state.rounds - 1) == 0)
    suspect = unsure | (stepping & (state.free_loops | overdue | ~(longest <= size)))
    blind = state.phase == _BLIND
    suspect &= ~discounted & ~blind
    grows, tie = lax.cond(
        anywhere(suspect),
        lambda: _inspected(backup, state, now, resting, rest_gap, suspect),
        lambda: (jnp.zeros_like(suspect), backup.zeros),
    )
    retry, doomed = tie.sum(0) > 0, tie == jnp.inf

    lanes = lanes.ending(grows, Status.NO_FINITE_SOLUTION)
    done = (settled & ~measuring) | (measured & ~retry & ~(blind & unsure))
    lanes = newton.concluded(lanes, now, progress, done, steps, method)
    repairs = state.repairs + retry
    unbounded = unsure & ~retry & step.finished
    lanes = lanes.ending(
        progress.broken | unbounded | (repairs > _MOST_REPAIRS), Status.OUT_OF_PRECISION
    )
    stepping &= ~retry & (lanes.status == RUNNING)
    sweep = functools.partial(newton.swept, functools.partial(_sweep, now, lanes, state.may_rest))
    step = step._replace(effort=step.effort.plus(_INSPECTION * anywhere(suspect)))
    lanes, pace = newton.improved(
        lanes, now, progress, step, stepping, pace, method, sweep, state.free_loops
    )
    tie = jnp.where(
        (tie > 0) & ~doomed,
        jnp.maximum(1.01 * tie + now.rounding + 16 * backup.temperature, 2 * lanes.tie),
        0,
    )
    lanes = lanes._replace(
        offset=jnp.where(doomed, 0, lanes.offset),
        relative=jnp.where(doomed, -jnp.inf, lanes.relative),
        tie=jnp.maximum(lanes.tie, tie),
    )

    # A probe that found no growth, and a blind attempt that did not succeed, both start again.
    failed = lanes.status == Status.OUT_OF_PRECISION
    probed = running & (state.phase == _PROBING) & (failed | (lanes.status == Status.CONVERGED))
    needs_start = jnp.where(discounted, pace.effort.patience == 0, state.rounds >= _BLIND_ROUNDS)
    lost = (
        running
        & blind
        & ((failed & ~discounted) | ((needs_start | unsure) & (lanes.status == RUNNING)))
    )
    return state._replace(
        lanes=lanes._replace(status=jnp.where(probed | lost, RUNNING, lanes.status)),
        pace=pace,
        rounds=state.rounds + 1,
        phase=jnp.where(probed, _PROBED, jnp.where(lost, _ASKING, state.phase)),
        repairs=repairs,
        resting=jnp.where(running, resting, state.resting),
    )


def _residual(backup: Backup, lanes: Lanes, may_rest: Array) -> tuple[Residual, Array, Array]:
    """The residual of `max(0, backup)` where resting is allowed, who rests, and what it gives up."""
    now = Residual.of(backup, lanes.offset, lanes.relative, lanes.tie)
    value, dead = lanes.offset + lanes.relative, lanes.relative == -jnp.inf
    rest_gap = jnp.where(may_rest, value + now.change, jnp.inf)
    resting = rest_gap <= _indifference(now, lanes)
    return now.stopped(resting | dead, jnp.where(dead, 0, -value)), resting, rest_gap


def _sweep(now: Residual, lanes: Lanes, may_rest: Array, relative: Array) -> Array:
    """`max(0, backup)` where resting is allowed. A state that cannot end stays at −inf."""
    ahead = now.centred.for_loops().sweep(relative, precise=True)
    rests = may_rest & (lanes.offset + ahead <= _indifference(now, lanes))
    return jnp.where(lanes.relative == -jnp.inf, -jnp.inf, jnp.where(rests, -lanes.offset, ahead))


def _indifference(now: Residual, lanes: Lanes) -> Array:
    """What going on must be worth to beat resting."""
    return jnp.maximum(lanes.tie, 4 * now.rounding)


def _steps_from_costs(now: Residual, lanes: Lanes) -> Array:
    """A bound on the expected number of steps if every step costs something, and +inf if not.

    Values then rise at each step, and can do so only as often as their range allows.
    """
    acting, alive = now.chain.leak < 1, lanes.relative > -jnp.inf
    top = jnp.where(alive, lanes.offset, -jnp.inf).max(0)
    below = jnp.where(alive, top - lanes.offset, 0)
    rise = now.chain.leak * top - now.chain.drop(lanes.offset)[0] - 4 * now.doubt
    steps = 2 + 2 * below.max(0) / jnp.maximum(jnp.where(acting, rise, jnp.inf).min(0), 0)
    return jnp.where(steps < _MOST_STEPS_FROM_COSTS, steps, jnp.inf)


def _bounds_steps(now: Residual, step: linear.Attempt) -> Array:
    """Whether the expected number of steps is at most twice `step.x`, at every state."""
    shortfall = jnp.maximum(0.5 - now.chain.drop(step.x)[0], 0) + jnp.maximum(-step.x, 0)
    return (step.host_error < 0.1) | (shortfall.sum(0) == 0)


def _inspected(
    backup: Backup, state: _State, now: Residual, resting: Array, rest_gap: Array, wanted: Array
) -> tuple[Array, Array]:
    """The lanes that grow for ever, and the ties that let all episodes end: +inf where none can."""
    storage, relative = backup.transitions.storage, state.lanes.relative
    believed, ahead = now.chain.transitions.probability, now.choice.q
    onward = jax.tree.map(jnp.zeros_like, believed)
    if backup.exact:
        ahead, onward = now.centred.reward, now.centred.outcome_values(relative)
    worth = [[x + q for x in xs] for xs, q in zip(onward, storage.at_action(ahead), strict=True)]
    behaviour = loops.Behaviour(
        policy=by_pair(now.choice.policy),
        believed=by_slot(storage, believed),
        worth=by_slot(storage, worth),
        value=(state.lanes.offset + relative).T,
        resting=resting.T,
        rest_gap=rest_gap.T,
        probing=state.phase == _PROBING,
    )
    inspect = functools.partial(loops.inspect, backup.exact)
    grows, tie = on_host(inspect, (wanted, relative.T), Tables.of(backup), behaviour, wanted)
    if backup.risk is None:
        return grows, tie.T
    falling = _falling(now, relative, wanted & (backup.risk < 0))
    return grows, jnp.where(falling, jnp.inf, tie.T)


def _falling(now: Residual, relative: Array, lanes: Array) -> Array:
    """States that lose at each step however good it would be to get out, and so are worth −inf.

    To a cautious agent, that can be so of a loop that it is sure to leave.
    """
    # Finite, since +inf would meet −inf, and far beyond any value that could be resolved.
    wall = float(jnp.finfo(relative.dtype).max) ** 0.75
    sealed, alive = now.centred.sealed(wall), relative > -jnp.inf

    def losing(inside: Array) -> Array:
        ahead = sealed.sweep(jnp.where(inside | ~alive, relative, wall), precise=True)
        return inside & (ahead - relative < -8 * now.rounding)

    return settle(losing, lanes & alive & ~now.centred.terminal)
