"""Compares beliefs with dynamax, and expected free energy with pymdp, on seeded random models.

    pip install dynamax inferactively-pymdp
    python benchmarks/peers_belief.py

A peer that is not installed is skipped. The exit status is 1 if one disagrees.
"""

import importlib.metadata
import importlib.util
import sys

import jax
import numpy as np

import cia_jax as cia

TOLERANCE = 1e-9


def problem(seed, n_states=6, n_actions=3, n_observations=4, steps=50):
    rng = np.random.default_rng(seed)
    return {
        "transitions": rng.dirichlet(np.ones(n_states), (n_states, n_actions)),
        "sensor": rng.dirichlet(np.ones(n_observations), n_states),
        "belief": rng.dirichlet(np.ones(n_states)),
        "preference": np.log(rng.dirichlet(np.ones(n_observations))),
        "observations": rng.integers(-1, n_observations, steps + 1),
        "actions": rng.integers(n_actions, size=steps),
    }


def ours(transitions, sensor, belief, preference, observations, actions):
    mdp = cia.MDP.from_dense(transitions, initial=belief)
    filtered = cia.belief.filter_states(mdp, sensor, observations, actions)
    return {
        "filtered": filtered.state,
        "smoothed": cia.belief.smooth_states(mdp, sensor, observations, actions).state,
        "log evidence": filtered.log_evidence,
        "free energy": cia.belief.expected_free_energy(mdp, sensor, preference=preference),
    }


def by_dynamax(transitions, sensor, belief, observations, actions, **_):
    from dynamax.hidden_markov_model import hmm_smoother

    evidence = np.where(observations[:, None] < 0, 0, np.log(sensor.T[observations]))
    matrices = jax.numpy.asarray(transitions.swapaxes(0, 1)[actions])
    result = hmm_smoother(belief, matrices, evidence)
    return {
        "filtered": result.filtered_probs,
        "smoothed": result.smoothed_probs,
        "log evidence": result.marginal_loglik,
    }


def by_pymdp(transitions, sensor, belief, preference, **_):
    from pymdp.control import compute_neg_efe_policy

    # pymdp puts the outcome first: A[observation, state] and B[next state, state, action].
    arrays = belief, sensor.T, transitions.transpose(2, 0, 1), preference
    model = [[jax.numpy.asarray(x)] for x in arrays]
    policies = jax.numpy.arange(transitions.shape[1])[:, None, None]
    score = jax.vmap(lambda p: compute_neg_efe_policy(*model, None, None, [[0]], [[0]], p))
    return {"free energy": -score(policies)}


PEERS = [("dynamax", "dynamax", by_dynamax), ("pymdp", "inferactively-pymdp", by_pymdp)]


def main():
    jax.config.update("jax_enable_x64", True)
    problems, agree = [problem(seed) for seed in range(20)], True
    for module, package, theirs in PEERS:
        if importlib.util.find_spec(module) is None:
            print(f"{package}: not installed, skipped")
            continue
        pairs = [(theirs(**given), ours(**given)) for given in problems]
        for name in pairs[0][0]:
            gap = np.max([np.abs(a[name] - b[name]).max() for a, b in pairs])
            agree &= bool(gap < TOLERANCE)
            print(f"{package} {importlib.metadata.version(package)}: {name} within {gap:.1e}")
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
