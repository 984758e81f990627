"""Plans and their fields across temperatures, against plain JAX."""

from functools import partial

import jax

import cia_jax as cia

from . import plain
from .floor import floor
from .measure import Workload, compiled, eager
from .problems import HORIZON, batch_size, contest, grid, on_grid, over_batch, temperatures

# At the coldest temperature, float32's rounding of a value moves a probability by about this much.
COLD_ROUNDING = 0.02


def solved(field, horizon=HORIZON, **options):
    def read(mdp, temperature):
        return getattr(cia.solve(mdp, temperature=temperature, horizon=horizon, **options), field)

    return read


def values(backup, n_states):
    (mdp, model), heat = grid(n_states), temperatures(batch_size(n_states))
    ours, exact = solved("value", backup=backup), backup == "exact"
    theirs = over_batch(partial(plain.values, horizon=HORIZON, exact=exact))
    # Each value is written once and read once. A logarithm counts as an exponential.
    size = HORIZON * mdp.n_states * len(heat)
    least = floor(8 * size, 24 * size, (12 if exact else 4) * size)
    workload = contest((ours, mdp, heat), (theirs, model, heat), floor_seconds=least)
    if not exact:
        workload.sides.append(compiled("cia_jax under vmap", over_batch(ours), mdp, heat))
    return workload


def action_table(field, n_states):
    theirs = partial(getattr(plain, field), horizon=HORIZON)
    return on_grid(n_states, solved(field), theirs, atol=COLD_ROUNDING * (field == "policy"))


def log_evidence(n_states):
    theirs = partial(plain.log_evidence, horizon=HORIZON)
    return on_grid(n_states, solved("log_evidence", backup="exact"), theirs)


def start_value(n_states):
    def ours(mdp, t):
        return cia.start_value(mdp, temperature=t, horizon=HORIZON)

    return on_grid(n_states, ours, partial(plain.first_values, horizon=HORIZON))


def risk(n_states):
    """Values across attitudes to risk, which stay clear of 0, where the plain formula fails."""
    (mdp, model), attitudes = grid(n_states), -temperatures(batch_size(n_states), 0.1)
    return contest(
        (lambda mdp, risk: solved("value", risk=risk)(mdp, 1.0), mdp, attitudes),
        (over_batch(lambda m, risk: plain.values(m, 1.0, HORIZON, risk=risk)), model, attitudes),
    )


def gradient(n_states):
    (mdp, model), heat = grid(n_states), temperatures(batch_size(n_states))

    def ours(reward, mdp, t):
        return solved("value")(mdp.replace(reward=reward), t)[:, 0].sum()

    def theirs(reward, model, t):
        first = over_batch(partial(plain.first_values, horizon=HORIZON))
        return first(model._replace(reward=reward), t).sum()

    size = HORIZON * mdp.n_states * len(heat)
    return contest(
        (jax.grad(ours), mdp.reward, mdp, heat),
        (jax.grad(theirs), mdp.reward, model, heat),
        without_jit=False,
        rtol=1e-3,
        floor_seconds=floor(12 * size, 72 * size, 8 * size),
        table_bytes=4 * size * (HORIZON + 1) // HORIZON,
    )


def dense_exact(n_states):
    mdp = cia.examples.random_mdp(n_states, 8)
    model, heat = plain.Model(None, mdp.probability, mdp.reward), temperatures(43 + n_states % 15)
    size = 20 * n_states * len(heat)
    return contest(
        (solved("value", 20, backup="exact"), mdp, heat),
        (over_batch(partial(plain.values, horizon=20, exact=True)), model, heat),
        floor_seconds=floor(8 * size, 16 * n_states * size, 9 * size),
    )


def many_models(count):
    models, heat = cia.examples.random_mdp(25, 4, batch=count), temperatures(25 + count % 7)
    mdp = cia.MDP.from_dense(models.probability[:, None], models.reward[:, None])
    theirs = jax.vmap(over_batch(partial(plain.values, horizon=140)), (0, None))
    size = 140 * 25 * len(heat) * count
    return contest(
        (solved("value", 140), mdp, heat),
        (theirs, plain.Model(None, models.probability, models.reward), heat),
        floor_seconds=floor(8 * size, 200 * size, 4 * size),
    )


def one_temperature(n_states):
    mdp, model = grid(n_states)
    return contest(
        (solved("value"), mdp, 1.0), (partial(plain.values, horizon=HORIZON), model, 1.0)
    )


def tiny(call, n_states):
    """One small problem as it is typed at a prompt, where the cost of a call is what counts."""
    mdp, model = grid(n_states)

    def occupancy(mdp):
        found = cia.occupancy(cia.solve(mdp, horizon=HORIZON))
        return found.state, found.state_action

    ours, theirs, length = {
        "policy": (lambda m: cia.solve(m, horizon=HORIZON).policy, plain.policy, HORIZON),
        "occupancy": (occupancy, plain.marginals, HORIZON),
        "discounted": (lambda m: cia.solve(m, discount=0.95).value, plain.discounted_values, 0.95),
    }[call]
    baseline = compiled("plain JAX", lambda model, t: theirs(model, t, length), model, 1.0)
    return Workload([eager("cia_jax", ours, mdp), baseline])
