"""How much each parameter moves the likelihood, from a few gradients and no Hessian."""

import numpy as np

from .objective import Objective

_PROBES = 8
RESCALED = 1.37
"""Derivatives are linear, so only their rounding differs if a seed is scaled by this and back."""


def sensitivity(objective: Objective, x: np.ndarray) -> np.ndarray:
    """`[n]`: the diagonal of the information, right to a small factor, for a fit of one block.

    It is `Σ count · score²` by Hutchinson's random probes, plus the penalty's curvature. Where a
    parameter's scores are all rounding, it is the size of the numbers that cancelled in them.
    """
    rng, root = np.random.default_rng(0), np.sqrt(objective.sample.count)
    probes = root * rng.standard_normal((_PROBES, len(root)))
    sums = np.array([objective.gradient_for(x, probe)[0] for probe in probes])
    again = np.array([objective.gradient_for(x, RESCALED * probe)[0] for probe in probes[:2]])
    size, noise = (sums**2).mean(0), ((again / RESCALED - sums[:2]) ** 2).mean(0)
    size = np.nan_to_num(np.where(size > 1e4 * noise, size, noise / objective.eps**2), posinf=0)
    signs = np.sign(rng.standard_normal(x.size))
    probe = signs / np.sqrt(np.maximum(filled(size), 1e-40))
    # Where choices are nearly certain, the curvature far outweighs the squared scores.
    bend = np.abs(objective.along(x, probe[None, :, None]).data.ravel() / probe) * (size > 0)
    size = np.maximum(size, bend / 10)
    if objective.penalty is not None:
        size += np.abs(objective.along(x, signs[None, :, None]).prior.ravel())
    return np.nan_to_num(size, posinf=0)


def scale_since(objective: Objective, start: np.ndarray, x: np.ndarray) -> np.ndarray:
    """`[1, n]`: how much a unit of each parameter moves a term, at the start or now.

    A parameter that has run off no longer shows the size that its effect once had.
    """
    size = np.maximum(sensitivity(objective, start), sensitivity(objective, x))
    return np.sqrt(filled(size) / objective.sample.total)[None]


def filled(size: np.ndarray) -> np.ndarray:
    """With the largest size along the last axis, or 1, in place of each 0."""
    largest = size.max(-1, keepdims=True)
    return np.where(size > 0, size, np.where(largest > 0, largest, 1))
