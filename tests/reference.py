"""A slow, obvious reference in float64, and seeded random models that mix every feature.

Nothing here is shared with the library. The exact backup is checked against a sum over all
trajectories, and the soft one against the same tree of trajectories, walked from its leaves.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

import cia_jax as cia

STORAGES = ["dense", "successors", "edges"]


@dataclasses.dataclass
class Case:
    """A successor table `[S, A, K]` with all the trimmings."""

    next_state: np.ndarray
    probability: np.ndarray
    reward: np.ndarray
    outcome_reward: np.ndarray
    terminated: np.ndarray
    terminal: np.ndarray
    initial: np.ndarray
    terminal_value: np.ndarray
    step_reward: np.ndarray
    action_prior: np.ndarray | None

    @property
    def horizon(self):
        return len(self.step_reward)

    def mdp(self, storage, dtype=float):
        def cast(x):
            return None if x is None else x.astype(dtype)

        shared = {
            "reward": cast(self.reward),
            "initial": cast(self.initial),
            "terminal": self.terminal,
            "action_prior": cast(self.action_prior),
        }
        p, r = cast(self.probability), cast(self.outcome_reward)
        if storage == "successors":
            extra = {"outcome_reward": r, "terminated": self.terminated}
            return cia.MDP.from_successors(self.next_state, p, **extra, **shared)
        n_states, n_actions = self.reward.shape
        state, action, _ = np.indices(p.shape)
        if storage == "dense":
            assert not self.terminated.any()
            dense = np.zeros((2, n_states, n_actions, n_states), dtype)
            dense[:, state, action, self.next_state] = p, r
            rewards = dense[1] if r.any() else None
            return cia.MDP.from_dense(dense[0], outcome_reward=rewards, **shared)
        # Shuffled, and without the rows of forbidden actions.
        rows = np.random.default_rng(0).permutation(np.flatnonzero(p.any(-1)[state, action]))
        columns = [x.ravel()[rows] for x in (state, action, self.next_state, p, r, self.terminated)]
        return cia.MDP.from_edges(
            *columns[:4],
            outcome_reward=columns[4],
            terminated=columns[5],
            n_states=n_states,
            n_actions=n_actions,
            **shared,
        )

    def options(self, dtype=float):
        return {
            "horizon": self.horizon,
            "terminal_value": self.terminal_value.astype(dtype),
            "step_reward": self.step_reward.astype(dtype),
        }

    def weights(self, t, s, prior):
        allowed = (
            (self.reward[s] + self.step_reward[t, s] > -np.inf)
            & ((self.probability[s] > 0) & (self.outcome_reward[s] > -np.inf)).any(-1)
            & ~self.terminal[s]
        )
        if self.action_prior is not None:
            return self.action_prior[s] * allowed
        return allowed / (max(allowed.sum(), 1) if prior == "uniform" else 1)

    def outcomes(self, t, s, a):
        for k in np.flatnonzero(self.probability[s, a]):
            reward = self.reward[s, a] + self.step_reward[t, s, a] + self.outcome_reward[s, a, k]
            yield (
                self.probability[s, a, k],
                self.next_state[s, a, k],
                reward,
                self.terminated[s, a, k],
            )


def random_case(
    seed, storage="successors", *, own_prior=False, ruin=True, shape=(5, 3, 2), horizon=3
):
    """`ruin` adds a dead end and −inf terminal values and outcome rewards."""
    rng = np.random.default_rng(seed)
    n_states, n_actions, n_outcomes = shape
    if storage == "dense":
        next_state = rng.random((n_states, n_actions, n_states)).argsort(-1)[..., :n_outcomes]
    else:
        # The states that are led to are the same for every seed, so that all compile alike.
        pool = np.random.default_rng(0).integers(n_states, size=shape).ravel()
        kept = np.ones(shape, bool)
        kept[1, 1] = False
        next_state = pool.reshape(shape)
        next_state[kept] = rng.permutation(next_state[kept])
    probability = rng.dirichlet(np.full(n_outcomes, 2.0), shape[:2])
    probability[0, 0] = np.eye(n_outcomes)[0]
    probability[1, 1] = 0
    reward = rng.normal(size=shape[:2])
    reward[2, 0] = -np.inf
    outcome_reward = rng.normal(size=shape)
    terminal_value = rng.normal(size=n_states)
    step_reward = rng.normal(size=(horizon, *shape[:2]))
    step_reward[1:2, 0, 1] = -np.inf
    initial = rng.dirichlet(np.ones(n_states))
    if ruin:
        reward[3] = -np.inf if seed % 2 else reward[3]
        terminal_value[rng.integers(n_states)] = -np.inf
        outcome_reward[0, 2, 0] = -np.inf
        initial = initial * (np.arange(n_states) != 3) / (1 - initial[3])
    prior = rng.uniform(0.2, 2, shape[:2])
    prior[0, 1] = 0
    return Case(
        next_state,
        probability,
        reward,
        outcome_reward,
        terminated=rng.random(shape) < (0 if storage == "dense" else 0.2),
        terminal=np.arange(n_states) == n_states - 1,
        initial=initial,
        terminal_value=terminal_value,
        step_reward=step_reward,
        action_prior=prior if own_prior else None,
    )


def times(factor, x):
    return x if x == -np.inf else factor * x


def soft_max(values, weights, temperature):
    values, weights = np.array(values, float), np.array(weights, float)
    live = (weights > 0) & (values > -np.inf)
    if not live.any():
        return -np.inf
    if temperature == 0:
        return values[live].max()
    return temperature * logsumexp(values[live] / temperature, b=weights[live])


class Path(NamedTuple):
    states: tuple
    actions: tuple
    chance: float
    """The product of the outcomes' probabilities."""
    total: float


def paths(case, t, s, discount, ended=False):
    """Every way on from state s at step t, with returns in the units of step 0."""
    if ended or t == case.horizon or case.terminal[s]:
        yield Path((s,), (), 1.0, times(discount**t, case.terminal_value[s]))
        return
    # Taking no action stands for being stranded.
    yield Path((s,), (None,), 1.0, -np.inf)
    for a in np.flatnonzero(case.weights(t, s, "counting")):
        for p, there, reward, ends in case.outcomes(t, s, a):
            for rest in paths(case, t + 1, there, discount, ends):
                total = times(discount**t, reward) + rest.total
                yield Path((s, *rest.states), (a, *rest.actions), p * rest.chance, total)


def prior_weight(case, path, t, prior):
    if None in path.actions:
        return 0.0
    steps = enumerate(zip(path.states, path.actions, strict=False), t)
    return path.chance * np.prod([case.weights(i, s, prior)[a] for i, (s, a) in steps])


def solve(case, *, backup, temperature, discount=1.0, prior=None, risk=None):
    """value, q and policy."""
    prior = prior or {"soft": "counting", "exact": "uniform"}[backup]
    n_states, n_actions = case.reward.shape
    value = np.empty((case.horizon + 1, n_states))
    q = np.full((case.horizon, n_states, n_actions), -np.inf)
    policy = np.zeros_like(q)
    for t in reversed(range(case.horizon + 1)):
        for s in range(n_states):
            if t == case.horizon or case.terminal[s]:
                value[t, s] = times(discount**t if backup == "exact" else 1, case.terminal_value[s])
                continue
            w = case.weights(t, s, prior)
            for a in np.flatnonzero(w):
                if backup == "exact":
                    ways = [way for way in paths(case, t, s, discount) if way.actions[0] == a]
                    weights = [prior_weight(case, way, t, prior) / w[a] for way in ways]
                    q[t, s, a] = soft_max([way.total for way in ways], weights, temperature)
                    continue
                p, there, reward, ends = map(np.array, zip(*case.outcomes(t, s, a), strict=True))
                ahead = np.where(ends, case.terminal_value[there], value[t + 1, there])
                x = reward + [times(discount, v) for v in ahead]
                with np.errstate(divide="ignore"):
                    q[t, s, a] = np.log(p @ np.exp(risk * x)) / risk if risk else p @ x
            value[t, s] = soft_max(q[t, s], w, temperature)
            if value[t, s] > -np.inf:
                gap = q[t, s] - value[t, s]
                shares = w * (np.exp(gap / temperature) if temperature else gap > -1e-12)
                policy[t, s] = shares / shares.sum()
    return value, q, policy


def marginals(case, weighted_paths):
    state = np.zeros((case.horizon + 1, len(case.initial)))
    state_action = np.zeros((case.horizon, *case.reward.shape))
    for weight, path in weighted_paths:
        state[range(len(path.states)), path.states] += weight
        for t, (s, a) in enumerate(zip(path.states, path.actions, strict=False)):
            if a is not None:
                state_action[t, s, a] += weight
    return state, state_action


def real_paths(case, policy, discount):
    """Each trajectory that the policy can take, with its probability."""
    for s in np.flatnonzero(case.initial):
        for path in paths(case, 0, s, discount):
            steps = enumerate(zip(path.states, path.actions, strict=False))
            choices = [
                not policy[t, x].any() if a is None else policy[t, x, a] for t, (x, a) in steps
            ]
            if weight := case.initial[s] * path.chance * np.prod(choices):
                yield weight, path


def evaluate(case, policy, discount):
    """The expected return and entropy."""
    expected = entropy = 0.0
    for weight, path in real_paths(case, policy, discount):
        expected += weight * path.total
        for t, (s, a) in enumerate(zip(path.states, path.actions, strict=False)):
            entropy -= 0 if a is None else weight * discount**t * np.log(policy[t, s, a])
    return expected, entropy


def posterior(case, temperature, discount, prior):
    """log Z, the marginals, and the believed return."""
    tilted, believed = [], 0.0
    for s in np.flatnonzero(case.initial):
        ways = [way for way in paths(case, 0, s, discount) if way.total > -np.inf]
        weights = np.array(
            [prior_weight(case, w, 0, prior) * np.exp(w.total / temperature) for w in ways]
        )
        tilted += zip(case.initial[s] * weights, ways, strict=True)
        mean = weights @ [way.total for way in ways] / weights.sum() if ways else -np.inf
        believed += case.initial[s] * mean
    evidence = sum(weight for weight, _ in tilted)
    return np.log(evidence), marginals(case, [(w / evidence, way) for w, way in tilted]), believed


def close(actual, expected, dtype=np.float64, scale=1):
    """Agreement to a few dozen roundings. Infinities must match, and NaN never passes."""
    tolerance = scale * (2e-5 if dtype == np.float32 else 1e-11)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=False)


def link_flows(tail, head, weight, trips):
    """Logit flows for `trips[origin, destination]`, by two dense solves for each destination."""
    flow, identity = np.zeros(len(tail)), np.eye(len(trips))
    for goal in np.flatnonzero(trips.sum(0)):
        own, matrix = weight * (tail != goal), identity.copy()
        np.subtract.at(matrix, (tail, head), own)
        z = np.linalg.solve(matrix, identity[goal])
        source = np.divide(trips[:, goal], z, out=np.zeros(len(z)), where=z > 1e-300)
        flow += np.linalg.solve(matrix.T, source)[tail] * own * z[head]
    return flow
