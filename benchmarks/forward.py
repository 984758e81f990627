"""What a plan does: returns, marginals and episodes. Both sides start from the model."""

from functools import partial

import jax

import cia_jax as cia

from . import plain
from .measure import mean_and_error
from .problems import HORIZON, batch_size, contest, grid, on_grid, temperatures
from .sweeps import COLD_ROUNDING

EPISODES = 1000


def figures(result):
    return result.expected_return, result.entropy, result.believed_return


def sweep(backup, n_states):
    def ours(mdp, t):
        return figures(cia.sweep(mdp, t, horizon=HORIZON, backup=backup))

    return on_grid(
        n_states, ours, partial(plain.evaluate, horizon=HORIZON, exact=backup == "exact")
    )


def discounted_sweep(n_states):
    def ours(mdp, t):
        return figures(cia.sweep(mdp, t, discount=0.95))

    return on_grid(n_states, ours, partial(plain.discounted_evaluate, discount=0.95), rtol=1e-3)


def evaluate(n_states):
    def ours(mdp, t):
        return figures(cia.evaluate(cia.solve(mdp, temperature=t, horizon=HORIZON)))

    return on_grid(n_states, ours, partial(plain.evaluate, horizon=HORIZON))


def plan_of(mdp, temperature, posterior):
    backup = "exact" if posterior else "soft"
    return cia.solve(mdp, temperature=temperature, horizon=HORIZON, backup=backup)


def marginals(n_states, posterior=False):
    def ours(mdp, t):
        found = (cia.posterior if posterior else cia.occupancy)(plan_of(mdp, t, posterior))
        return found.state, found.state_action

    theirs = partial(plain.marginals, horizon=HORIZON, posterior=posterior)
    return on_grid(n_states, ours, theirs, rtol=COLD_ROUNDING)


def episodes(n_states, posterior=False):
    (mdp, model), heat = grid(n_states), temperatures(batch_size(n_states))

    def ours(key, mdp, t):
        sample = cia.sample_posterior if posterior else cia.rollout
        found = sample(key, plan_of(mdp, t, posterior), EPISODES)
        return found.state, found.action, found.reward, found.total_return

    def theirs(key, model, t):
        one = partial(plain.sample, horizon=HORIZON, episodes=EPISODES, posterior=posterior)
        return jax.vmap(one, (0, None, 0))(jax.random.split(key, len(t)), model, t)

    return contest(
        (ours, jax.random.key(0), mdp, heat),
        (theirs, jax.random.key(1), model, heat),
        # A cold posterior has so few likely paths that its sampling error is no guide.
        rtol=1e-3,
        statistic=lambda result: mean_and_error(result[-1]),
    )
