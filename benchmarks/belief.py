"""Hidden states on the grid, against recursions on probabilities that are rescaled each step."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import logsumexp, softmax
from jax.scipy.special import entr

import cia_jax as cia

from . import plain
from .problems import HORIZON, batch_size, contest, grid, simulate, temperatures

N_OBSERVATIONS = 6
dot = partial(jnp.matmul, precision="highest")


def hidden(n_states):
    """Both models, a sensor, and a batch of beliefs."""
    (mdp, model), rng = grid(n_states), np.random.default_rng(0)
    sensor = rng.dirichlet(np.ones(N_OBSERVATIONS), mdp.n_states)
    beliefs = rng.dirichlet(np.ones(mdp.n_states), batch_size(n_states))
    return mdp, model, sensor.astype(np.float32), beliefs.astype(np.float32)


def sequences(count):
    rng = np.random.default_rng(1)
    observations = rng.integers(N_OBSERVATIONS, size=(count, HORIZON + 1))
    return observations, rng.integers(4, size=(count, HORIZON))


def taking(model, action):
    return plain.Model(*(x[:, action, None] for x in model))


def predict(model, belief, action):
    return plain.push(taking(model, action), belief[:, None])


def observe(sensor, belief, observation):
    """The new belief, and the observation's probability."""
    joint = belief * sensor[:, observation]
    return joint / joint.sum(), joint.sum()


def plain_update(model, sensor, belief, action, observation):
    return observe(sensor, predict(model, belief, action), observation)


def plain_filter(model, sensor, observations, actions):
    def step(belief, seen):
        belief, chance = plain_update(model, sensor, belief, *seen)
        return belief, (belief, chance)

    first, chance = observe(sensor, jnp.full(len(sensor), 1 / len(sensor)), observations[0])
    later, chances = jax.lax.scan(step, first, (actions, observations[1:]))[1]
    return jnp.concatenate([first[None], later]), jnp.log(chance) + jnp.log(chances).sum()


def plain_smooth(model, sensor, observations, actions):
    def step(message, inputs):
        belief, action, observation = inputs
        message = plain.expect(taking(model, action), message * sensor[:, observation])[:, 0]
        message /= (belief * message).sum()
        return message, belief * message

    filtered, log_evidence = plain_filter(model, sensor, observations, actions)
    inputs = filtered[:-1], actions, observations[1:]
    smoothed = jax.lax.scan(step, jnp.ones(len(sensor)), inputs, reverse=True)[1]
    return jnp.concatenate([smoothed, filtered[-1:]]), log_evidence


def states(n_states, smooth=False):
    mdp, model, sensor, beliefs = hidden(n_states)

    def ours(*arguments):
        found = (cia.belief.smooth_states if smooth else cia.belief.filter_states)(*arguments)
        return found.state, found.log_evidence

    theirs = jax.vmap(plain_smooth if smooth else plain_filter, (None, None, 0, 0))
    seen = sequences(len(beliefs))
    return contest((ours, mdp, sensor, *seen), (theirs, model, sensor, *seen), rtol=1e-3)


def update(n_states):
    mdp, model, sensor, beliefs = hidden(n_states)
    observation, action = (x[:, 0] for x in sequences(len(beliefs)))
    theirs = jax.vmap(lambda *given: plain_update(*given)[0], (None, None, 0, 0, 0))
    given = sensor, beliefs, action, observation
    return contest((cia.belief.update, mdp, *given), (theirs, model, *given))


def infer_goal(n_states):
    """From plans that are already solved, one for each temperature, and 100 paths of states."""
    (mdp, model), heat = grid(n_states), temperatures(batch_size(n_states), 0.3)
    plans = cia.solve(mdp, temperature=heat, horizon=HORIZON)
    paths = simulate(cia.solve(mdp, horizon=HORIZON), 100).state

    def theirs(model, values, heat, paths):
        def log_chance(later, temperature, state, next_state):
            row = plain.Model(*(x[state] for x in model))
            policy = softmax(plain.backup(row, later, temperature)[0] / temperature)
            arrives = row.probability * (row.next_state == next_state[:, None, None])
            return jnp.log((policy * arrives.sum(-1)).sum(-1))

        steps = jax.vmap(log_chance, (0, None, 1, 1), 1)
        scores = jax.vmap(steps, (0, 0, None, None), 2)
        each = scores(values[:, 1:], heat, paths[:, :-1], paths[:, 1:])
        return softmax(jnp.pad(each.cumsum(1), ((0, 0), (1, 0), (0, 0))))

    return contest(
        (lambda *given: cia.belief.infer_goal(*given).posterior, plans, paths),
        (theirs, model, plans.value, heat, paths),
        rtol=1e-3,
    )


def decision(found):
    return found.q, found.policy, found.value


def decide(q):
    return q, softmax(q), logsumexp(q, -1)


def average_q(n_states):
    """From a plan that is already solved."""
    mdp, model, _, beliefs = hidden(n_states)
    plan = cia.solve(mdp, horizon=HORIZON)

    def theirs(model, values, beliefs):
        return decide(dot(beliefs, plain.backup(model, values[1], 1.0)[0]))

    return contest(
        (lambda *given: decision(cia.belief.average_q(*given)), plan, beliefs),
        (theirs, model, plan.value, beliefs),
        rtol=1e-3,
    )


def plain_tree(model, sensor, belief, depth):
    def after(action):
        def branch(observation):
            later, chance = observe(sensor, predicted, observation)
            return chance * logsumexp(plain_tree(model, sensor, later, depth - 1))

        predicted = predict(model, belief, action)
        return jax.vmap(branch)(jnp.arange(N_OBSERVATIONS)).sum()

    q = dot(belief, model.reward)
    return q if depth == 1 else q + jax.vmap(after)(jnp.arange(len(q)))


def look_ahead(n_states):
    mdp, model, sensor, (belief, *_) = hidden(n_states)
    return contest(
        (lambda *given: decision(cia.belief.look_ahead(*given, depth=3)), mdp, sensor, belief),
        (lambda *given: decide(plain_tree(*given, 3)), model, sensor, belief),
    )


def expected_free_energy(n_states):
    mdp, model, sensor, beliefs = hidden(n_states)
    preference = np.linspace(-1, 1, N_OBSERVATIONS, dtype=np.float32)

    def ours(mdp, sensor, beliefs, preference):
        return cia.belief.expected_free_energy(mdp, sensor, beliefs, preference=preference)

    def theirs(model, sensor, beliefs, preference):
        # Pulling the sensor back through the dynamics once serves every belief.
        seen = jax.vmap(plain.expect, (None, 1))(model, sensor)
        noise = plain.expect(model, entr(sensor).sum(-1))
        chances = jnp.einsum("bs,osa->bao", beliefs, seen, precision="highest")
        gain = dot(beliefs, model.reward - noise) + (chances * preference + entr(chances)).sum(-1)
        return -gain

    given = sensor, beliefs, preference
    return contest((ours, mdp, *given), (theirs, model, *given))
