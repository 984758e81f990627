"""Policy iteration where episodes must end by themselves, or nearly so.

With no discount the backup can have many fixed points, and the right one is earned by a policy that
ends. Newton steps are damped, so that one that never ends does no harm. The host reads a start from
the structure of the graph, and looks into loops. A lane is done once its residual is rounding and
its policy's expected number of steps has been bounded, which proves that it ends.
"""

import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..bellman import Terms
from ..numerics.control_flow import anywhere
from ..numerics.host import on_host
from ..numerics.softmax import finite_part
from . import linear
from .convergence import LOOSEST_TOLERANCE, Convergence, Iterate, concluded
from .episode_length import bounds_steps, steps_from_costs
from .inspection import inspected
from .options import Options
from .outcome_graph import Tables
from .policy_iteration import Pace, backed_up, first_iterate, improved
from .problem import Problem
from .residual import Residual, copied, precision
from .resting import backup_or_rest, residual_or_rest
from .solution import RUNNING, Solution, Status
from .structure import Structure, structure_of
from .terms import terms_of, zero_values

# A lane does not know the structure, asks for it, is in its probe, asks again after that, or knows.
_BLIND, _ASKING, _PROBING, _PROBED, _INFORMED = range(5)
# Where the structure costs more than a solve, it waits until this many rounds have not been enough.
_BLIND_ROUNDS = 16
# A damped step moves no value by much more than this many times the largest.
_LONGEST_STEP = 8
# A look at the loops costs about this many backups.
_INSPECTION = 200
# After the first number of repairs a lane's goals begin to widen, and after the second it fails.
_MANY_REPAIRS, _MOST_REPAIRS = 24, 256
_MOST_WIDENINGS = 6


class _State(NamedTuple):
    """Arrays are `[L]`, or `[S, L]` for resting. See `Structure` for the last three."""

    iterate: Iterate
    pace: Pace
    rounds: Array
    phase: Array
    repairs: Array
    """How often the policy was found not to end, and was given ties that let it."""
    careful: Array
    """Whether this is a second attempt, after one that failed among free loops."""
    widenings: Array
    """How often its episodes were too long to vouch for, and its ties were widened."""
    resting: Array
    may_rest: Array
    solved: Array
    free_loops: Array


def solve(problem: Problem) -> Solution:
    """Iterates until every lane has converged or failed."""
    terms, options = terms_of(problem), problem.options
    iterate, none = first_iterate(terms, problem), zero_values(terms) != 0
    hopeful, count = options.linear_solver == "dense" or not problem.storage.gathers, iterate.stalls
    phase = count + jnp.where(hopeful | (terms.exit_probability > 0), _BLIND, _ASKING)
    no = none[0]
    start = _State(iterate, Pace.first(), jnp.int32(0), phase, count, no, count, none, none, no, no)

    def advance(state: _State) -> _State:
        asking = state.iterate.running & ((state.phase == _ASKING) | (state.phase == _PROBED))
        restart = functools.partial(_restarted, terms, problem.mdp.can_rest, asking)
        return _round(terms, options, lax.cond(anywhere(asking), restart, lambda s: s, state))

    end = lax.while_loop(lambda s: anywhere(s.iterate.running), advance, start)
    resting = end.resting & (end.iterate.status == Status.CONVERGED)
    patience = jnp.broadcast_to(end.pace.effort.patience, phase.shape)
    return end.iterate.solution(resting=resting.T, patience=patience)


def _restarted(terms: Terms, can_rest: bool, asking: Array, state: _State) -> _State:
    """The lanes that ask start again from the structure that the host finds."""
    values, effort = zero_values(terms).T, state.pace.effort
    found = on_host(
        functools.partial(structure_of, terms.exact, can_rest),
        Structure(
            values, values, values, state.may_rest.T, asking, asking, asking, effort.patience
        ),
        Tables.of(terms),
        asking,
        state.phase == _ASKING,
    )
    iterate = Iterate.at(found.offset.T, found.relative.T, asking)._replace(
        iterations=state.iterate.iterations,
        tie=found.tie.T,
    )
    new = state._replace(
        iterate=iterate,
        phase=jnp.where(found.probing, _PROBING, _INFORMED).astype(state.phase.dtype),
        repairs=jnp.zeros_like(state.repairs),
        may_rest=found.may_rest.T,
        solved=found.solved,
        free_loops=found.free_loops,
    )
    new = jax.tree.map(lambda x, y: jnp.where(asking, x, y) if x.ndim else y, new, state)
    effort = effort._replace(patience=jnp.fmin(found.patience, effort.patience))
    return new._replace(pace=new.pace._replace(effort=effort))


class _Roles(NamedTuple):
    """What one round does for each running lane."""

    stepping: Array
    """A Newton step."""
    measuring: Array
    """Its residual is rounding, and its number of steps is yet to be bounded."""
    bounded: Array
    """Nothing: its residual is rounding, and that bound is known."""
    checking: Array
    """Its ties were widened, and what that policy earns is compared with the values."""

    @classmethod
    def of(cls, state: _State, near: Convergence, steps: Array) -> Self:
        running = state.iterate.running
        checking = running & (state.widenings > 0)
        settled = running & ~checking & (near.settled | state.solved)
        measuring = settled & (steps == jnp.inf)
        return cls(running & ~settled & ~checking, measuring, settled & ~measuring, checking)


def _round(terms: Terms, options: Options, state: _State) -> _State:
    """A Newton step in the lanes that need one, and a bound on the steps in the settled ones."""
    iterate, discounted, blind = (
        _with_blur(terms, state),
        terms.exit_probability > 0,
        state.phase == _BLIND,
    )
    now, resting, rest_gap = residual_or_rest(terms, iterate, state.may_rest)
    near, slight = _convergence(terms, options, state, now)
    steps = jnp.where(discounted, 1 / terms.exit_probability, steps_from_costs(now, iterate))
    steps = jnp.where(state.solved, jnp.minimum(steps, len(resting)), steps)
    roles = _Roles.of(state, near, steps)

    step, longest, too_long = _solved(options, state, now, near, roles, discounted)
    measured = roles.measuring & bounds_steps(now, step)
    steps = jnp.where(roles.measuring, 2 * longest, steps)
    # Values that creep up for ever have a residual of about the temperature over the steps.
    creeping = (terms.temperature > 0) & (steps * now.bound.max(0) > terms.temperature / 8)
    unsure = roles.measuring & (~measured | creeping)

    overdue = (state.rounds >= 8) & (state.rounds & (state.rounds - 1) == 0)
    moving = (roles.stepping | roles.checking) & (state.free_loops | overdue | too_long)
    suspect = (unsure | moving) & ~discounted & ~blind
    grows, tie = lax.cond(
        anywhere(suspect),
        lambda: inspected(
            terms, state.iterate, state.phase == _PROBING, now, resting, rest_gap, suspect
        ),
        lambda: (jnp.zeros_like(suspect), zero_values(terms)),
    )
    improper = tie.sum(0) > 0  # The policy may never end.
    repairs, sound = state.repairs + improper, ~improper & step.finished

    done = roles.bounded | (measured & ~improper & ~(blind & unsure))
    iterate = iterate.ending(grows, Status.NO_FINITE_SOLUTION)
    iterate = concluded(iterate, now, near, done, steps, options)
    iterate = iterate.ending((unsure & sound) | (repairs > _MOST_REPAIRS), Status.OUT_OF_PRECISION)
    iterate = _checked(iterate, now, step, roles.checking & sound)

    stepping = roles.stepping & ~improper & iterate.running
    repeat = functools.partial(
        backed_up, functools.partial(backup_or_rest, now, iterate, state.may_rest)
    )
    step = step._replace(effort=step.effort.plus(_INSPECTION * anywhere(suspect)))
    iterate, pace = improved(
        iterate, now, near, step, stepping, state.pace, options, repeat, slight
    )
    new = state._replace(
        iterate=_repaired(iterate, now, tie),
        pace=pace,
        rounds=state.rounds + 1,
        repairs=repairs,
        resting=jnp.where(state.iterate.running, resting, state.resting),
    )
    active = state.iterate.running
    return _next_phase(new, active, discounted, unsure, active & ~roles.stepping)


def _solved(
    options: Options,
    state: _State,
    now: Residual,
    near: Convergence,
    roles: _Roles,
    discounted: Array,
) -> tuple[linear.Attempt, Array, Array]:
    """The round's one linear solve, its largest entry, and whether that passes the largest value.

    Its source is the residual, or 1 for each step in a lane that is measuring.
    """
    size = jnp.maximum(jnp.abs(state.iterate.offset), now.size).max(0)
    damping = jnp.where(roles.stepping & ~discounted, _damping(state, now, near, size), 0)
    moving = roles.stepping | roles.checking
    step = linear.inverse(now.chain.stopped(damping), options.linear_solver)(
        jnp.where(roles.measuring, 1, jnp.where(moving & ~near.overflowed, near.source, 0)),
        jnp.where(roles.measuring, 1, near.goal) / 4,
        jnp.where(roles.measuring | roles.checking, 0, near.forcing),
        state.pace.allowance(moving & near.slow & state.iterate.finished),
        state.pace.effort,
        False,
    )
    longest = jnp.abs(step.x).max(0)
    return step, longest, ~(longest <= size)


def _damping(state: _State, now: Residual, near: Convergence, size: Array) -> Array:
    """The chance of stopping at each state that bounds a Newton step, whatever the policy.

    A careful attempt also bounds the rounding that a policy which dawdles would add up, and which
    can lift the values onto a fixed point above the true one. The price is slower last digits.
    """
    most_noise = max(8 * float(jnp.finfo(size.dtype).eps), 1e-10)
    return (abs(near.source) / _LONGEST_STEP + state.careful * now.roundoff / most_noise) / size


def _with_blur(terms: Terms, state: _State) -> Iterate:
    """With neighbours on a free loop tied within their rounding, lest it steer them.

    The very best policy may dawdle for ever to save less than a rounding of its value. Once it has
    been found to, ties reach 1, 4, 16 and more such roundings.
    """
    iterate = state.iterate
    unit, wider = precision(iterate.tie.dtype), (state.widenings > 0) * (1 << 2 * state.widenings)
    blur = unit * (copied(iterate.offset, iterate.relative) + wider * abs(iterate.offset) / 16)
    applies = iterate.running & state.free_loops & (blur > terms.temperature)
    return iterate._replace(tie=jnp.where(applies, jnp.maximum(iterate.tie, blur), iterate.tie))


def _convergence(
    terms: Terms, options: Options, state: _State, now: Residual
) -> tuple[Convergence, Array]:
    """The lanes' convergence, and the moves `[S, L]` that are too slight to centre on.

    A free loop copies its best value to all of its states, so it would chase each new rounding. In
    such lanes the centring is held still, which fixes the rounding, and no residual is ignored.
    """
    unit, repairs = (
        precision(now.size.dtype),
        jnp.maximum(state.repairs, state.free_loops * state.rounds // 2).astype(now.size.dtype),
    )
    leeway = unit * (repairs >= _MANY_REPAIRS) * jnp.minimum(2 ** (repairs / 2 - _MANY_REPAIRS), 16)
    near = Convergence.of(now, state.iterate, terms, options, leeway)
    source = jnp.where(state.free_loops, finite_part(now.change), near.source)
    slight = 64 * unit * state.free_loops * (jnp.abs(state.iterate.offset) + now.size)
    return near._replace(source=source), slight


def _checked(iterate: Iterate, now: Residual, step: linear.Attempt, lanes: Array) -> Iterate:
    """Ends the lanes with widened ties, whose step is what that policy earns less the value.

    No backup improves the value, so it stands if a policy that ends earns nearly as much.
    """
    loss = jnp.abs(step.x)
    beyond = jnp.maximum(loss - LOOSEST_TOLERANCE * (abs(iterate.offset) + now.size), 0).sum(0)
    iterate = iterate._replace(error=jnp.where(lanes, 2 * loss.max(0), iterate.error))
    iterate = iterate.ending(lanes & (beyond == 0) & ~(step.host_error > 0.1), Status.CONVERGED)
    return iterate.ending(lanes, Status.OUT_OF_PRECISION)


def _repaired(iterate: Iterate, now: Residual, tie: Array) -> Iterate:
    """With the host's ties for the next round, and −inf where it found no way out."""
    dead_end = tie == jnp.inf
    # Wide enough for the way out to be likely, and wider each time that it has not been.
    wide = jnp.maximum(1.01 * tie + now.roundoff + 16 * now.centred.temperature, 2 * iterate.tie)
    return iterate._replace(
        offset=jnp.where(dead_end, 0, iterate.offset),
        relative=jnp.where(dead_end, -jnp.inf, iterate.relative),
        tie=jnp.where((tie > 0) & ~dead_end, wide, iterate.tie),
    )


def _next_phase(
    state: _State, active: Array, discounted: Array, unsure: Array, settled: Array
) -> _State:
    """A probe that found no growth, and a blind attempt that is failing, both start again.

    So does a lane that fails among free loops. If its steps are then still too many, it is checked
    with wider ties.
    """
    iterate = state.iterate
    failed = iterate.status == Status.OUT_OF_PRECISION
    probed = active & (state.phase == _PROBING) & (failed | (iterate.status == Status.CONVERGED))
    # Under a discount, a start from shortest paths pays only where iteration has no hope.
    late = jnp.where(discounted, state.pace.effort.patience == 0, state.rounds > _BLIND_ROUNDS)
    lost = (failed & ~discounted) | (iterate.running & (late | unsure))
    lost &= active & (state.phase == _BLIND)
    dawdling = active & failed & state.free_loops & (state.phase == _INFORMED)
    widened = dawdling & settled & state.careful & (state.widenings < _MOST_WIDENINGS)
    lost |= dawdling & ~state.careful
    status = jnp.where(probed | lost | widened, RUNNING, iterate.status)
    return state._replace(
        iterate=iterate._replace(status=status),
        careful=state.careful | dawdling,
        widenings=state.widenings + widened,
        phase=jnp.where(probed, _PROBED, jnp.where(lost, _ASKING, state.phase)),
    )
