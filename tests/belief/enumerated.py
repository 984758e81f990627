"""Hidden-state questions answered by listing every sequence, on the shared random models."""

import itertools

import numpy as np

from tests.reference import random_case, soft_max, times


def hidden_case(storage, seed=0, **options):
    """A model with every feature, and a sensor with three observations, one entry of it 0."""
    case = random_case(seed, storage, **options)
    case.step_reward[:] = 0
    sensor = np.random.default_rng(seed).dirichlet(np.ones(3), len(case.initial))
    sensor[0] = [0.7, 0.3, 0]
    return case, sensor


def histories(case, sensor, observations, actions, policy=None):
    """Each (weight, states) that explains the observations.

    With no policy an action of −1 is no step. With one it is a step whose action was not seen.
    """

    def sensed(state, observation):
        return 1.0 if observation < 0 else sensor[state, observation]

    ways = [(p * sensed(s, observations[0]), (s,), False) for s, p in enumerate(case.initial)]
    for t, (taken, seen) in enumerate(zip(actions, observations[1:], strict=True)):
        longer = []
        for weight, states, ended in ways:
            s = states[-1]
            if policy is None and taken < 0:
                longer.append((weight * sensed(s, seen), (*states, s), ended))
            elif not ended:
                chances = case.weights(0, s, "counting") > 0 if policy is None else policy[t, s]
                for a in np.flatnonzero(chances) if taken < 0 else [taken]:
                    for p, there, _, ends in case.outcomes(0, s, a):
                        step = chances[a] * p * sensed(there, seen)
                        longer.append((weight * step, (*states, there), ends))
        ways = longer
    return [(weight, states) for weight, states, _ in ways if weight > 0]


def smoothed(case, sensor, observations, actions):
    """The marginals `[T+1, S]` and the log evidence. NaN and −inf if there is no history."""
    mass = np.zeros((len(observations), len(case.initial)))
    for weight, states in histories(case, sensor, observations, actions):
        mass[range(len(states)), states] += weight
    with np.errstate(divide="ignore", invalid="ignore"):
        return mass / mass[0].sum(), np.log(mass[0].sum())


def tree(case, sensor, belief, depth, temperature, discount, prior, preference, curiosity):
    """Q and V of a belief that holds no terminal state, by plain recursion."""
    support = np.flatnonzero(belief)
    weights = np.array([case.weights(0, s, "counting") for s in support])
    safe = (weights > 0).all(0)
    q = np.full(len(safe), -np.inf)
    for a in np.flatnonzero(safe):
        q[a], arrived, going = 0, np.zeros(len(belief)), np.zeros(len(belief))
        for s in support:
            for p, there, reward, ends in case.outcomes(0, s, a):
                stops = ends or case.terminal[there] or depth == 1
                last = times(discount, case.terminal_value[there]) if stops else 0
                q[a] += belief[s] * p * (reward + last)
                arrived[there] += belief[s] * p
                going[there] += belief[s] * p * (not stops)
        seen = arrived @ sensor
        q[a] += seen @ preference
        for s, o in itertools.product(*map(range, sensor.shape)):
            if joint := arrived[s] * sensor[s, o]:
                q[a] += curiosity * joint * np.log(sensor[s, o] / seen[o])
        for joint in going * sensor.T:
            if chance := joint.sum():
                settings = depth - 1, temperature, discount, prior, preference, curiosity
                q[a] += chance * times(discount, tree(case, sensor, joint / chance, *settings)[1])
    shared = max(safe.sum(), 1) if prior == "uniform" else 1
    return q, soft_max(q, safe * (belief[support] @ weights) / shared, temperature)
