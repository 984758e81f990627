"""Problems with no horizon, each against a solver written for its structure.

Under `jit` both sides close over the model's fixed tables, as a user's likelihood does.
"""

import itertools
import os
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax.nn import log_softmax, logsumexp, softmax
from scipy.sparse.csgraph import connected_components, dijkstra
from scipy.sparse.linalg import splu

import cia_jax as cia

from .measure import Side, Workload, compiled
from .problems import simulate

BUS_COSTS = (10.075, 2.293)
MAPS = {48_147: "Berlin_0_256.map", 253_792: "maze512-32-9.map"}


def reward_of(features, weights):
    return (features * weights[..., None, None, :]).sum(-1)


def choices(mdp, discount, episodes, steps):
    plan = cia.solve(mdp, discount=discount)
    return cia.Demonstrations.from_rollout(simulate(plan, episodes, steps))


def likelihood_gradient(mdp, discount, demos):
    def likelihood(weights, features):
        plan = cia.solve(mdp.replace(reward=reward_of(features, weights)), discount=discount)
        return cia.log_likelihood(plan, demos).sum()

    return jax.grad(likelihood)


def our_gradient(mdp, discount, demos, weights, features):
    return compiled("cia_jax", likelihood_gradient(mdp, discount, demos), weights, features)


def bus(batch, n_states):
    """The likelihood's gradient at one pair of costs, or at each of a batch."""
    discount, increments = 0.9999, (0.3919, 0.5953, 0.0128)
    mdp = cia.examples.bus(*BUS_COSTS, increments=increments, n_states=n_states)
    demos, features = choices(mdp, discount, 37, 117), cia.examples.bus_features(n_states)
    costs = BUS_COSTS * np.random.default_rng(0).uniform(0.7, 1.3, (*batch, 2))
    counts, state = np.zeros((n_states, 2)), np.arange(n_states)[:, None]
    np.add.at(counts, (demos.state, demos.action), 1)
    keep = np.zeros((n_states, n_states))
    np.add.at(keep, (state, np.minimum(state + np.arange(3), n_states - 1)), increments)

    def q_of(reward, value):
        kept = keep @ value
        return reward + discount * jnp.stack([kept, jnp.full_like(kept, kept[0])], -1)

    def newton(reward, value):
        q = q_of(reward, value)
        policy, residual = jax.lax.stop_gradient(softmax(q)), logsumexp(q, -1) - value
        chain = policy[:, :1] * keep + policy[:, 1:] * keep[0]
        step = jnp.linalg.solve(jnp.eye(n_states) - discount * chain, residual)
        return value + step, jnp.abs(residual).max()

    def likelihood(costs, features):
        reward = reward_of(features, costs)
        # Convergence is quadratic, so the step from a residual of 1e-4 leaves about 1e-8.
        value, _ = jax.lax.while_loop(
            lambda carry: carry[1] > 1e-4,
            lambda carry: newton(jax.lax.stop_gradient(reward), carry[0]),
            (jnp.zeros(n_states), jnp.inf),
        )
        # At the fixed point, one more step has the implicit derivative.
        return (counts * log_softmax(q_of(reward, newton(reward, value)[0]))).sum()

    theirs = jax.vmap(jax.grad(likelihood), (0, None)) if batch else jax.grad(likelihood)
    sides = [
        our_gradient(mdp, discount, demos, costs, features),
        compiled("plain JAX, Newton", theirs, costs, features),
    ]
    if batch:
        one = jax.jit(likelihood_gradient(mdp, discount, demos))
        members, table = list(jnp.asarray(costs)), jnp.asarray(features)
        sides.append(
            Side("cia_jax, one by one", lambda: [one(x, table) for x in members], read=np.stack)
        )
    return Workload(sides, rtol=1e-6)


def life_cycle(n_states):
    """School, work or home. A state is an age, years of school and of work, and a wage shock."""
    discount, ages = 0.95, 41
    shocks = np.array([[0.7, 0.2, 0.1], [0.2, 0.6, 0.2], [0.1, 0.2, 0.7]], np.float32)
    cells = n_states / (ages * len(shocks))
    schooling = round((cells / 2) ** 0.5)
    experience = round(cells / schooling)
    school, work = np.indices((schooling, experience)).reshape(2, -1)
    next_cell = np.stack(
        [
            np.minimum(school + 1, schooling - 1) * experience + work,
            school * experience + np.minimum(work + 1, experience - 1),
            school * experience + work,
        ],
        -1,
    )
    shape = (ages, len(next_cell), len(shocks))
    age, cell, shock = np.indices(shape).reshape(3, -1)
    features = np.zeros((len(age), 3, 5), np.float32)
    features[:, 0, 0] = -1 - age / 10
    features[:, 1, 1:4] = np.stack([school[cell] / 10, work[cell] / 10, shock - 1], -1)
    features[:, 2, 4] = 1
    weights = np.float32([0.5, 0.8, 0.3, 0.7, 1.0])
    older = np.minimum(age + 1, ages - 1)[:, None] * shape[1] + next_cell[cell]
    next_state = older[..., None] * len(shocks) + np.arange(len(shocks))
    mdp = cia.MDP.from_successors(
        next_state,
        np.broadcast_to(shocks[shock, None], next_state.shape),
        reward_of(features, weights),
        initial=((age == 0) & (cell == 0)) / len(shocks),
        terminal=age == ages - 1,
    )
    demos = choices(mdp, discount, 150, ages - 1)

    def likelihood(weights, features):
        def year(value, reward):
            expected = jnp.matmul(value, shocks.T, precision="highest")
            q = reward + discount * expected[next_cell].swapaxes(1, 2)
            return logsumexp(q, -1), q

        rewards = reward_of(features, weights).reshape(*shape, 3)[:-1]
        q = jax.lax.scan(year, jnp.zeros(shape[1:]), rewards, reverse=True)[1].reshape(-1, 3)
        return log_softmax(q[demos.state])[np.arange(len(demos)), demos.action].sum()

    # Away from the truth, where the gradient would be only noise.
    start = 0.8 * weights
    sides = [
        our_gradient(mdp, discount, demos, start, features),
        compiled("plain JAX, a scan over ages", jax.grad(likelihood), start, features),
    ]
    return Workload(sides, rtol=1e-3)


def corridor(n_states):
    """Each step costs 1, and goes left or right as meant, nowhere, or the other way."""
    temperature, chances, state = 0.3, np.array([0.8, 0.1, 0.1]), np.arange(n_states)
    next_state = np.clip(state[:, None, None] + [[-1, 0, 1], [1, 0, -1]], 0, n_states - 1)
    probability, reward = np.broadcast_to(chances, next_state.shape), -np.ones((n_states, 2))
    mdp = cia.MDP.from_successors(next_state, probability, reward, terminal=state == n_states - 1)
    moves = [
        scipy.sparse.csc_array((probability[:, a].ravel(), (state.repeat(3), to.ravel())))
        for a, to in enumerate(next_state.swapaxes(0, 1))
    ]
    backwards = (sum(moves) > 0).T.tocsr().astype(float)
    # The goal is worth 0, so it drops out of the equations.
    moves = [move[:-1, :-1] for move in moves]
    identity = scipy.sparse.eye_array(n_states - 1, format="csc")

    def newton():
        value = -dijkstra(backwards, indices=n_states - 1)[:-1]
        while True:
            q = reward[:-1].T + np.stack([move @ value for move in moves])
            soft = temperature * np.logaddexp(*(q / temperature))
            # Each step costs 1, so this residual is also the values' relative error.
            if np.abs(soft - value).max() < 1e-5:
                return np.append(soft, 0)
            policy = np.exp((q - soft) / temperature)
            chain = sum(
                scipy.sparse.csc_array((m.data * p[m.indices], m.indices, m.indptr), m.shape)
                for m, p in zip(moves, policy, strict=True)
            )
            # A band needs no reordering, and has no dense blocks to gather.
            factors = splu(identity - chain, "NATURAL", relax=1, panel_size=1)
            value += factors.solve(soft - value)

    sides = [
        Side("cia_jax", lambda: cia.solve(mdp, temperature=temperature, discount=1).value),
        Side("SciPy, Newton with sparse LU", newton),
    ]
    return Workload(sides)


def top_of_map(n_states):
    """The smallest map with this many free cells, cut after them, and a mask of those cells."""
    name = MAPS[min(size for size in MAPS if size >= n_states)]
    rows = (Path(os.environ["CIA_JAX_DATA"]) / "maps" / name).read_text().split()[7:]
    height = 1 + np.searchsorted(np.cumsum([row.count(".") for row in rows]), n_states)
    header = ["type octile", f"height {height}", f"width {len(rows[0])}", "map"]
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, name)).write_text("\n".join(header + rows[:height]))
        return cia.read_map(path), np.array([list(row) for row in rows[:height]]) == "."


def moves_between(free):
    """The length of each of the eight moves that cuts no corner. Cells are in reading order."""
    index = np.pad(np.where(free, free.cumsum().reshape(free.shape) - 1, -1), 1, constant_values=-1)
    y, x = np.nonzero(index >= 0)
    edges = []
    for down, right in set(itertools.product((-1, 0, 1), repeat=2)) - {(0, 0)}:
        ahead = index[y + down, x + right]
        (state,) = np.nonzero((ahead >= 0) & (index[y + down, x] >= 0) & (index[y, x + right] >= 0))
        edges.append((np.full(len(state), np.hypot(down, right)), state, ahead[state]))
    length, *ends = map(np.concatenate, zip(*edges, strict=True))
    return scipy.sparse.csr_array((length, np.int32(ends)), (len(y), len(y)))


def shortest_path(n_states):
    """The cost from every cell to the last cell of the map's largest connected part."""
    model, free = top_of_map(n_states)
    backwards = moves_between(free)  # Every move can be undone at the same cost.
    part = connected_components(backwards)[1]
    goal = np.flatnonzero(part == np.bincount(part).argmax())[-1]
    mdp = model.with_goal(model.states[goal]).mdp
    sides = [
        Side("cia_jax", lambda: cia.solve(mdp, temperature=0, discount=1).value),
        Side("SciPy, Dijkstra", lambda: -dijkstra(backwards, indices=goal)),
    ]
    return Workload(sides)
