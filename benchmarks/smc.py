"""Planning by sampling, against the same particle filter in plain JAX, over independent runs."""

import jax
import jax.numpy as jnp
from jax.nn import logsumexp, softmax

import cia_jax as cia

from . import plain
from .measure import mean_and_error
from .problems import batch_size, contest, grid

HORIZON = 25


def plain_q(key, step, start, n_actions, particles):
    """Every particle tries every action, and the candidates are resampled in strata."""
    actions = jnp.arange(n_actions)

    def after(key, first):
        def advance(state, inputs):
            key, log_prior = inputs
            moving, drawing = jax.random.split(key)
            keys = jax.random.split(moving, (particles, n_actions))
            tried, reward = jax.vmap(jax.vmap(step, (0, None, 0)), (0, 0, None))(
                keys, state, actions
            )
            logs = (reward + log_prior).ravel()
            strata = (jnp.arange(particles) + jax.random.uniform(drawing, (particles,))) / particles
            total = softmax(logs).cumsum()
            chosen = jnp.searchsorted(total, strata * total[-1])
            return jax.tree.map(lambda x: x.ravel()[chosen], tried), logsumexp(logs)

        log_priors = jnp.log(
            jnp.full((HORIZON, n_actions), 1 / n_actions).at[0].set(actions == first)
        )
        state = jax.tree.map(lambda x: jnp.full(particles, x), start)
        growth = jax.lax.scan(advance, state, (jax.random.split(key, HORIZON), log_priors))[1]
        return (growth - jnp.log(particles)).sum()

    return jax.vmap(after)(jax.random.split(key, n_actions), actions)


def runs(our_step, their_step, start, n_actions, particles):
    def ours(key, start):
        options = {"n_actions": n_actions, "horizon": HORIZON, "particles": particles}
        return cia.smc.plan(key, our_step, start, **options).q

    def theirs(key, start):
        return plain_q(key, their_step, start, n_actions, particles)

    keys = jax.random.split(jax.random.key(0), (2, batch_size(particles)))
    return contest(
        (jax.vmap(ours, (0, None), 1), keys[0], start),
        (jax.vmap(theirs, (0, None), 1), keys[1], start),
        without_jit=False,
        statistic=mean_and_error,
    )


def pendulum(particles):
    def step(key, state, action):
        angle, speed = state
        speed += 0.1 * (10 * jnp.sin(angle) + 3.0 * (action - 1) + 0.3 * jax.random.normal(key))
        angle += 0.1 * speed
        return (angle, speed), jnp.cos(angle) - 1 - 0.01 * speed**2

    return runs(step, step, (jnp.float32(2), jnp.float32(0)), 3, particles)


def tabular(particles):
    mdp, model = grid(2000)
    next_state, probability, reward = jax.device_put(model)

    def step(key, state, action):
        outcome = plain.draw(key, probability[state, action])
        return next_state[state, action, outcome], reward[state, action]

    return runs(cia.smc.tabular(mdp).step, step, jnp.int32(1000), 4, particles)
