"""The forward message `log p(state, everything seen so far)`.

It is kept as a log. A belief can fall below the smallest float and then be vindicated, as when 60
readings point one way and the next 100 the other, and a filter that had rounded it to 0 would stay
certain and wrong.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..model.dynamics import Dynamics
from ..numerics.control_flow import anywhere
from ..numerics.softmax import finite_part, log_of, soft_maximum
from .inputs import MISSING


def log_total(logs: Array) -> Array:
    """`log Σ exp` over the first axis."""
    return soft_maximum(logs, jnp.ones((), logs.dtype))


def log_likelihoods(sensor: Array, observations: Array) -> Array:
    """`[T+1, S, L]` from `[L, S, O]` and `[L, T+1]`. A missing observation favours no state."""
    seen = observations[:, None]
    likelihood = jnp.take_along_axis(sensor, seen, axis=2, mode="clip")
    return jnp.where(seen == MISSING, 0, log_of(likelihood)).T


def branches(dynamics: Dynamics) -> list[Dynamics]:
    """The outcomes after which an episode goes on and, if there are any, those that end it."""
    return [dynamics] if dynamics.terminated is None else [dynamics, dynamics.endings()]


def forward(
    dynamics: Dynamics,
    initial: Array,
    evidence: Array,
    log_choice: Callable[[Array], Array],
    moves: Array,
) -> tuple[Array, Array]:
    """The messages `[T+1, S, L]`, less a constant a step, and the log evidence so far `[T+1, L]`.

    Args:
        dynamics: the model's transitions.
        initial: `[S, L]`.
        evidence: `[T+1, S, L]`, the log-likelihood of each step's observation.
        log_choice: from a step to `[A, S, L]`, the log weight of each action there.
        moves: `[T, L]`, false where a sequence is padded and the state stays as it is.
    """
    ways = branches(dynamics)

    def absorb(message: Array, evidence: Array) -> tuple[Array, tuple[Array, Array]]:
        message += evidence
        shift = lax.stop_gradient(finite_part(message.max((0, 1))))
        message -= shift
        return message, (log_total(message), shift)

    @jax.checkpoint
    def advance(message: Array, columns: tuple) -> tuple[Array, tuple[Array, Array]]:
        step, moved, evidence = columns
        flow = message[0] + log_choice(step)
        arrived = jnp.stack([_log_push(way, flow) for way in ways])
        return absorb(jnp.where(moved, arrived, message), evidence)

    unended = jnp.arange(len(ways))[:, None, None] == 0
    message, first = absorb(jnp.where(unended, log_of(initial), -jnp.inf), evidence[0])
    messages, shifts = (x[None] for x in first)
    if len(moves):
        _, later = lax.scan(advance, message, (jnp.arange(len(moves)), moves, evidence[1:]))
        messages, shifts = map(jnp.concatenate, zip((messages, shifts), later, strict=True))
    return messages, jnp.cumsum(shifts, 0) + log_total(messages.swapaxes(0, 1))


def _log_push(dynamics: Dynamics, flow: Array) -> Array:
    """`log push(exp(flow))`, `[S, L]` from `[A, S, L]`."""

    def push(mass: Array) -> Array:
        return dynamics.push(dynamics.storage.split_actions(mass))

    # One peak for all states makes this a plain product, which serves until some state underflows.
    peak = lax.stop_gradient(finite_part(flow.max((0, 1))))
    mass = push(jnp.exp(flow - peak))
    reached = lax.stop_gradient(push((flow > -jnp.inf).astype(flow.dtype))) > 0
    lost = anywhere(reached & (mass < jnp.finfo(flow.dtype).tiny ** 0.25))
    careful = jax.checkpoint(lambda x: dynamics.log_push(dynamics.storage.split_actions(x)))
    return lax.cond(lost, careful, lambda _: peak + log_of(mass), flow)
