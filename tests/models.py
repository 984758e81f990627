"""Tiny models that several tests share."""

import jax.numpy as jnp
import numpy as np

import cia_jax as cia


def from_matrix(storage, transitions, reward=None, **options):
    """The model `[S, A, S]` in the given storage."""
    transitions = np.asarray(transitions, float)
    if storage == "dense":
        return cia.MDP.from_dense(transitions, reward, **options)
    if storage == "successors":
        width = np.count_nonzero(transitions, -1).max()
        table = np.argsort(-transitions, -1)[..., :width]
        probability = np.take_along_axis(transitions, table, -1)
        return cia.MDP.from_successors(table, probability, reward, **options)
    rows, (n_states, n_actions, _) = transitions.nonzero(), transitions.shape
    sizes = {"n_states": n_states, "n_actions": n_actions}
    return cia.MDP.from_edges(*rows, transitions[rows], reward, **sizes, **options)


def go_to(storage, reward, targets=((0, 1), (0, 1)), **options):
    """Action a leads from state s to `targets[s][a]`. Episodes start in state 0."""
    identity = np.eye(len(targets))
    return from_matrix(storage, identity[np.array(targets)], reward, initial=identity[0], **options)


def one_step(rewards):
    return cia.MDP.from_dense(np.ones((1, len(rewards), 1)), [rewards])


def stay_or_quit(stay):
    """One state. Action 0 pays `stay`, and action 1 pays −1 and ends the episode."""
    reward = jnp.stack([stay, -jnp.ones_like(stay)], -1)[..., None, :]
    return cia.MDP.from_edges([0, 0], [0, 1], [0, 0], reward=reward, terminated=[False, True])
