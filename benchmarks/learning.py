"""Likelihoods and fits with a horizon, on simulated choices."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

import cia_jax as cia

from . import plain
from .floor import ON_CPU
from .measure import Side, Workload
from .problems import contest, grid, simulate

FIT_HORIZON, WEIGHTS = 30, np.array([1.0, -0.5, 0.3, 0.7])


def likelihood_gradient(n_states, maps, episodes, traced=False):
    """In every entry of the reward, whose leading axes are `maps`. `traced` rows are arguments."""
    mdp, model = grid(n_states, slip=0)
    reward = np.random.default_rng(0).standard_normal((*maps, mdp.n_states, 4), dtype=np.float32)
    seen = simulate(cia.solve(mdp.replace(reward=reward), horizon=50), episodes)
    known = cia.Demonstrations.from_rollout(seen)

    def ours(reward, mdp, demos=known):
        return cia.log_likelihood(cia.solve(mdp.replace(reward=reward), horizon=50), demos).sum()

    def theirs(reward, model, state, action):
        def one(reward, state, action):
            return plain.log_likelihood(model._replace(reward=reward), 1.0, state, action)

        return (jax.vmap(one) if maps else one)(reward, state, action).sum()

    return contest(
        (jax.grad(ours), reward, mdp, *[seen] * traced),
        (jax.grad(theirs), reward, model, seen.state[..., :-1], seen.action),
        without_jit=False,
        rtol=1e-3,
    )


def layer(n_states, traced=False):
    return likelihood_gradient(n_states, ((33 if ON_CPU else 300) + n_states % 8,), 4, traced)


def panel(n_states, traced=False):
    return likelihood_gradient(n_states, (), 1500, traced)


def choices(n_states, weights, temperature):
    """Both models, features, and 500 episodes as demonstrations and as arrays."""
    mdp, model = grid(n_states)
    features = np.random.default_rng(1).normal(size=(mdp.n_states, 4, len(weights)))
    truth = mdp.replace(reward=mdp.reward + features @ weights)
    seen = simulate(cia.solve(truth, temperature=temperature, horizon=FIT_HORIZON), 500)
    data = jax.device_put((model, features, seen.state[:, :-1], seen.action))
    return mdp, features, cia.Demonstrations.from_rollout(seen), data


def against_scipy(fit, split, start, data, report=lambda *found: found):
    """`split` makes weights and a temperature of the vector that SciPy varies."""

    def ours():
        found = fit()
        return found.params, found.standard_errors()

    def log_likelihood(vector, model, features, *seen):
        weights, temperature = split(vector)
        reward = model.reward + (features * weights).sum(-1)
        return plain.log_likelihood(model._replace(reward=reward), temperature, *seen)

    sides = [Side("cia_jax", ours, read=lambda found: [ravel_pytree(x)[0] for x in found])]
    for method in ("BFGS", "trust-exact"):
        estimate = plain.estimator(log_likelihood, data[-1].size, method)
        sides.append(Side(f"plain JAX, {method}", lambda f=estimate: report(*f(start, *data))))
    return Workload(sides, rtol=1e-3)


def fit_temperature(n_states):
    mdp, _, demos, data = choices(n_states, WEIGHTS[:0], 0.6)
    return against_scipy(
        lambda: cia.fit_temperature(mdp, demos, horizon=FIT_HORIZON),
        lambda log: (WEIGHTS[:0], jnp.exp(log[0])),
        np.zeros(1),
        data,
        report=lambda log, error: (np.exp(log), np.exp(log) * error),
    )


def fit_reward(n_states):
    mdp, features, demos, data = choices(n_states, WEIGHTS, 1.0)
    return against_scipy(
        lambda: cia.fit_reward(mdp, features, demos, horizon=FIT_HORIZON),
        lambda weights: (weights, 1.0),
        0 * WEIGHTS,
        data,
    )


def fit_model(n_states):
    mdp, features, demos, data = choices(n_states, WEIGHTS, 0.6)
    start = {"log_temperature": 0.0, "weights": 0 * WEIGHTS}

    def model(params):
        changed = mdp.replace(reward=mdp.reward + (features * params["weights"]).sum(-1))
        temperature = jnp.exp(params["log_temperature"])
        return cia.solve(changed, temperature=temperature, horizon=FIT_HORIZON)

    return against_scipy(
        lambda: cia.fit_model(model, start, demos),
        lambda vector: (vector[1:], jnp.exp(vector[0])),
        np.zeros(1 + len(WEIGHTS)),
        data,
    )


def fit_types(n_states):
    """Two types. The rival also tries 8 starts, and takes its errors at the best."""
    mdp, model = grid(n_states)
    features = np.random.default_rng(1).normal(size=(mdp.n_states, 4, 2))
    plans = (
        cia.solve(mdp.replace(reward=mdp.reward + features @ weights), horizon=FIT_HORIZON)
        for weights in WEIGHTS.reshape(2, 2)
    )
    seen = jax.tree.map(lambda *x: jnp.concatenate(x), *map(simulate, plans, (350, 150)))
    data = jax.device_put((model, features, seen.state[:, :-1], seen.action))
    demos = cia.Demonstrations.from_rollout(seen)

    def ours():
        found = cia.fit_reward(mdp, features, demos, horizon=FIT_HORIZON, types=2)
        return found.params, found.standard_errors()

    def log_likelihood(vector, model, features, *seen):
        def of_type(weights):
            reward = model.reward + (features * weights).sum(-1)
            return plain.episode_log_likelihood(model._replace(reward=reward), 1.0, *seen)

        shares = jax.nn.log_softmax(jnp.append(vector[4], 0))[:, None]
        return jax.nn.logsumexp(jax.vmap(of_type)(vector[:4].reshape(2, 2)) + shares, 0).sum()

    estimate = plain.estimator(log_likelihood, seen.action.size)

    def theirs():
        found = estimate(np.random.default_rng(0).normal(0, 0.1, (8, 5)), *data)
        return [x[:4].reshape(2, 2)[:: 1 if found[0][4] > 0 else -1] for x in found]

    return Workload([Side("cia_jax", ours), Side("plain JAX, BFGS", theirs)], rtol=1e-3)
