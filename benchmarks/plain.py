"""What a good user would write instead: scans with logsumexp, for one model and one temperature.

It imports nothing from the library, so that a script that uses it starts as a user's would.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.nn import log_softmax, logsumexp, softmax


class Model(NamedTuple):
    """Dense if `next_state` is None. If `probability` is, each action has one certain outcome."""

    next_state: jax.Array | None
    probability: jax.Array | None
    reward: jax.Array


def at_outcomes(model, x):
    return x if model.next_state is None else x[model.next_state]


def expect(model, x):
    """`[S, A]`: the mean of `x [S]` over the next state."""
    if model.next_state is None:
        return jnp.matmul(model.probability, x, precision="highest")
    if model.probability is None:
        return x[model.next_state[..., 0]]
    return (model.probability * x[model.next_state]).sum(-1)


def push(model, mass):
    """`[S]`: where `mass [S, A]` goes."""
    return jnp.zeros(len(mass)).at[model.next_state].add(mass[..., None] * model.probability)


def tilted(model, value, scale):
    """The log weights of outcomes, when luck counts for `exp(value / scale)`."""
    return at_outcomes(model, value) / scale + jnp.log(model.probability)


def believed(model, value, temperature):
    """The dynamics given that all goes well."""
    return model._replace(probability=softmax(tilted(model, value, temperature)))


def backup(model, later, temperature, exact=False, risk=None):
    """Q and V, from the next step's V."""
    if exact or risk is not None:
        scale = temperature if exact else 1 / risk
        q = model.reward + scale * logsumexp(tilted(model, later, scale), -1)
    else:
        q = model.reward + expect(model, later)
    log_prior = -jnp.log(q.shape[-1]) if exact else 0
    return q, temperature * (logsumexp(q / temperature, -1) + log_prior)


def backward(model, temperature, horizon, keep=lambda q, value, later: None, **options):
    """The first values, and what `keep` makes of each step."""

    def step(later, _):
        q, value = backup(model, later, temperature, **options)
        return value, keep(q, value, later)

    return jax.lax.scan(step, jnp.zeros(len(model.reward)), length=horizon, reverse=True)


def first_values(model, temperature, horizon, **options):
    return backward(model, temperature, horizon, **options)[0]


def values(model, temperature, horizon, **options):
    table = backward(model, temperature, horizon, lambda _, value, __: value, **options)[1]
    return jnp.concatenate([table, jnp.zeros_like(table[:1])])


def q(model, temperature, horizon):
    return backward(model, temperature, horizon, lambda q, *_: q)[1]


def policy(model, temperature, horizon, form=softmax):
    return backward(model, temperature, horizon, lambda q, *_: form(q / temperature))[1]


def log_policy(model, temperature, horizon):
    return policy(model, temperature, horizon, log_softmax)


def log_evidence(model, temperature, horizon):
    first = first_values(model, temperature, horizon, exact=True)
    return logsumexp(first / temperature) - jnp.log(len(first))


def accumulate(model, chances, gain, later):
    """One step of a policy's expected sum of `gain [S, A]`."""
    return (chances * (gain + expect(model, later))).sum(-1)


def evaluate(model, temperature, horizon, exact=False):
    """The return, the entropy and the believed return, from one scan that keeps no table."""

    def step(carry, _):
        later, earned, entropy, hoped = carry
        q, value = backup(model, later, temperature, exact)
        logs = log_softmax(q / temperature)
        chances = jnp.exp(logs)
        if exact:
            hoped = accumulate(believed(model, later, temperature), chances, model.reward, hoped)
        earned = accumulate(model, chances, model.reward, earned)
        return (value, earned, accumulate(model, chances, -logs, entropy), hoped), None

    _, earned, entropy, hoped = jax.lax.scan(
        step, (jnp.zeros(len(model.reward)),) * 4, length=horizon
    )[0]
    return earned.mean(), entropy.mean(), (hoped if exact else earned).mean()


def chain(model, temperature, horizon, posterior):
    """The log weights of the start. For each step the policy, and the next values if needed."""

    def keep(q, _, later):
        return softmax(q / temperature), later if posterior else None

    first, steps = backward(model, temperature, horizon, keep, exact=posterior)
    return first / temperature if posterior else jnp.zeros_like(first), steps


def marginals(model, temperature, horizon, posterior=False):
    def step(here, inputs):
        chances, later = inputs
        taken = here[:, None] * chances
        dynamics = believed(model, later, temperature) if posterior else model
        return push(dynamics, taken), (here, taken)

    start, steps = chain(model, temperature, horizon, posterior)
    last, (state, state_action) = jax.lax.scan(step, softmax(start), steps)
    return jnp.concatenate([state, last[None]]), state_action


def draw(key, chances):
    """By inversion, which takes one random number a row where `categorical` takes one an entry."""
    uniform = jax.random.uniform(key, (*chances.shape[:-1], 1))
    return (uniform > chances.cumsum(-1)[..., :-1]).sum(-1, dtype="int32")


def sample(key, model, temperature, horizon, episodes, posterior=False):
    """States, actions and rewards with the episode first, and each episode's return."""

    def step(state, inputs):
        key, (chances, later) = inputs
        choosing, moving = jax.random.split(key)
        action = draw(choosing, chances[state])
        row = Model(*(x[state, action] for x in model))
        odds = (believed(row, later, temperature) if posterior else row).probability
        return row.next_state[jnp.arange(episodes), draw(moving, odds)], (state, action, row.reward)

    start, steps = chain(model, temperature, horizon, posterior)
    keys = jax.random.split(key, horizon + 1)
    first = jax.random.choice(keys[0], len(start), (episodes,), p=softmax(start)).astype("int32")
    last, (state, action, reward) = jax.lax.scan(step, first, (keys[1:], steps))
    return jnp.concatenate([state, last[None]]).T, action.T, reward.T, reward.sum(0)


def log_likelihood(model, temperature, state, action):
    return episode_log_likelihood(model, temperature, state, action, lambda x: x.sum()).sum()


def episode_log_likelihood(model, temperature, state, action, keep=lambda x: x):
    """Of episodes `[N, T]`, by a scan that scores only the rows that were observed."""

    def step(later, seen):
        q, value = backup(model, later, temperature)
        return value, keep(q[seen] - value[seen[0]]) / temperature

    last = jnp.zeros(len(model.reward))
    return jax.lax.scan(step, last, (state.T, action.T), reverse=True)[1].sum(0)


def settle(improve, start, value_of=lambda x: x, tolerance=1e-6):
    """Repeats `improve` until it moves the values by less than this share of the largest."""

    def step(carry):
        better = improve(carry[0])
        old, new = value_of(carry[0]), value_of(better)
        return better, jnp.abs(new - old).max() > tolerance * jnp.abs(new).max()

    return jax.lax.while_loop(lambda carry: carry[1], step, (start, True))[0]


def discounted_values(model, temperature, discount):
    start = jnp.zeros(len(model.reward))
    return settle(lambda value: backup(model, discount * value, temperature)[1], start)


def discounted_evaluate(model, temperature, discount, sweeps=10):
    """Modified policy iteration on the return and the entropy, which add up to the value."""

    def value_of(sums):
        return sums[0] + temperature * sums[1]

    def improve(sums):
        logs = log_softmax(backup(model, discount * value_of(sums), temperature)[0] / temperature)
        chances = jnp.exp(logs)

        def sweep(_, sums):
            pairs = zip((model.reward, -logs), sums, strict=True)
            return [accumulate(model, chances, gain, discount * later) for gain, later in pairs]

        return jax.lax.fori_loop(0, sweeps, sweep, sums)

    earned, entropy = settle(improve, [jnp.zeros(len(model.reward))] * 2, value_of, 1e-5)
    return earned.mean(), entropy.mean(), earned.mean()


def estimator(log_likelihood, n_choices, method="BFGS"):
    """`(start, *data) → (estimates, standard errors)` by SciPy, which compiles only once.

    Of several starts, the best counts.
    """
    import numpy as np
    from scipy.optimize import minimize  # Slow to import, and only fits need it.

    def loss(*arguments):
        return -log_likelihood(*arguments) / n_choices

    slope, curvature = jax.jit(jax.value_and_grad(loss)), jax.jit(jax.hessian(loss))

    def estimate(start, *data):
        hess = None if method == "BFGS" else curvature
        runs = (
            minimize(slope, x, data, method, True, hess, options={"gtol": 1e-5})
            for x in np.atleast_2d(start)
        )
        found = min(runs, key=lambda run: run.fun).x
        return found, np.sqrt(np.diag(np.linalg.inv(n_choices * curvature(found, *data))))

    return estimate
