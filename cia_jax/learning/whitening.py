"""Features on any scale or offset, turned into ones that float32 can fit.

Raw years and their squares differ from a straight line only in their sixth digit. So a fit works
with combinations of the features that are uncorrelated and of size 1, found here in float64.
"""

import numpy as np

from ..model.mdp import MDP
from ..numerics.devices import fetched
from ..planning.options import Options

# If no eigenvalue of their correlations is below this, features are only scaled, and stay sparse.
_INDEPENDENT = 1e-2


def whitened(features: np.ndarray, mdp: MDP, options: Options) -> tuple[np.ndarray, np.ndarray]:
    """New features, and the matrix that takes their weights to those of the given ones.

    Both give the same policy. A combination that is zero, to the rounding of the given type, comes
    out as exactly zero.
    """
    eps = np.finfo(features.dtype if features.dtype.kind == "f" else float).eps
    given, shape = features.astype(float), features.shape
    rows = _centred(given, mdp, options).reshape(-1, shape[-1])
    scale = np.array([_typical(column) for column in rows.T])
    rows = rows / scale
    # A few huge entries, as stand in for actions that are never taken, must not hide the others.
    damping = 1 / np.maximum(np.abs(rows).max(1, keepdims=True) / 8, 1)
    damped = rows * damping
    gram = damped.T @ damped
    length = np.sqrt(np.diagonal(gram))
    present = np.flatnonzero(length)
    correlation = (gram / np.outer(*[np.where(length, length, 1)] * 2))[np.ix_(present, present)]
    rounding = eps * np.linalg.norm(given.reshape(rows.shape) * damping / scale, axis=0)
    matrix, kept = np.eye(shape[-1]), length > rounding
    if len(present) and np.linalg.eigvalsh(correlation)[0] < _INDEPENDENT:
        _, sizes, axes = np.linalg.svd(np.linalg.qr(damped[:, present] / length[present], "r"))
        sizes, axes = np.pad(sizes, (0, len(present) - len(sizes))), axes.T / length[present, None]
        kept[present] = real = sizes > rounding[present] @ np.abs(axes) + 1e-14 * sizes[0]
        matrix[np.ix_(present, present)] = axes * np.sqrt(len(rows)) / np.where(real, sizes, 1)
        rows = rows @ matrix
    return (rows * kept).reshape(shape), matrix / scale[:, None]


def _typical(column: np.ndarray) -> float:
    """A power of 2 near the size of the entries that are not 0, so that dividing is exact."""
    sizes = np.abs(column[column != 0])
    return 2.0 ** np.round(np.log2(np.median(sizes[:: 1 + len(sizes) // 999]))) if sizes.size else 1


def _centred(features: np.ndarray, mdp: MDP, options: Options) -> np.ndarray:
    """Less an offset that all choices share, and that so changes no policy.

    It is the most ordinary row, so that features which were collinear or sparse stay so.
    """
    can_end = (x is not None and fetched(x).any() for x in (mdp.terminal, mdp.terminated))
    if options.horizon != 1 and (options.undiscounted or any(can_end)):
        return features
    # With one step, only the actions of one state are ever compared.
    size, one_step = features.shape[-1], options.horizon == 1
    groups = features if one_step else features.reshape(*features.shape[:-3], -1, size)
    few = groups if one_step else groups[..., :: 1 + 2 * (groups.shape[-2] // 1999), :]
    gaps = np.abs(few - np.median(few.reshape(-1, size), 0))
    distance = gaps @ [1 / _typical(column) for column in gaps.reshape(-1, size).T]
    ordinary = np.take_along_axis(few, distance.argmin(-1)[..., None, None], -2)
    return (groups - ordinary).reshape(features.shape)
