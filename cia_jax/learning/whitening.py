"""Features on any scale or offset, turned into ones that float32 can fit.

Raw years and their squares differ from a straight line only in their sixth digit. So a fit works
with combinations of the features that are uncorrelated and of size 1, found here in float64. What
is ordinary is judged from the choices that were made, since other entries may be huge fillers.
"""

from typing import Any, NamedTuple

import numpy as np

from ..model.mdp import MDP
from ..numerics.devices import fetched
from ..planning.options import Options
from .demonstrations import Demonstrations

# If no eigenvalue of their correlations is below this, features are only scaled, and stay sparse.
_INDEPENDENT = 1e-2
# Medians are taken over about this many choices.
_FEW = 2000


class Whitened(NamedTuple):
    """Features that give the same policies as the user's."""

    features: np.ndarray
    matrix: np.ndarray
    """`[F, F]`: takes their weights to those of the user's."""
    offset: np.ndarray
    """What was first taken off the user's, which changes values and no policy."""


def whitened(
    features: np.ndarray, mdp: MDP, options: Options, demos: Demonstrations, links: Any = None
) -> Whitened:
    """A combination that is zero, to the rounding of the given type, comes out as exactly zero.

    Given the state and action of each of E `links`, the features are `[..., E, 1, F]`.
    """
    eps = np.finfo(features.dtype if features.dtype.kind == "f" else float).eps
    given, size = features.astype(float, copy=False), features.shape[-1]
    state, allowed = demos.state, _allowed(mdp)
    if links is not None:
        row = np.zeros((mdp.n_states, mdp.n_actions), np.int32)
        row[links] = np.arange(mdp.n_outcomes)
        state = row.ravel().take(state * mdp.n_actions + demos.action, mode="clip")
        allowed = np.broadcast_to(allowed, row.shape)[links][:, None]
    allowed = allowed.any(1, keepdims=True) if given.shape[-2] == 1 else allowed
    chosen, matters = _chosen(given.shape, demos, state), np.broadcast_to(allowed, given.shape[:-1])
    offset = _offset(given, given[chosen].reshape(-1, size), matters, mdp, options)
    centred = (given - offset) * matters[..., None]
    rows = centred.reshape(-1, size)
    scale = _typical(centred[chosen].reshape(-1, size), _typical(rows, 1))
    rows = rows / scale
    # Huge entries, as price an action out, must not hide the others.
    damping = matters.reshape(-1, 1) / np.maximum(np.abs(rows).max(1, keepdims=True) / 8, 1)
    damped = rows * damping
    rounding = eps * np.linalg.norm(given.reshape(rows.shape) * damping / scale, axis=0)
    length = np.linalg.norm(damped, axis=0)
    matrix, kept = np.eye(size), length > rounding
    present = np.flatnonzero(kept)
    unit = damped[:, present] / length[present]
    if len(present) and np.linalg.eigvalsh(unit.T @ unit)[0] < _INDEPENDENT:
        _, sizes, axes = np.linalg.svd(np.linalg.qr(unit, "r"))
        sizes, axes = np.pad(sizes, (0, len(present) - len(sizes))), axes.T / length[present, None]
        kept[present] = real = sizes > rounding[present] @ np.abs(axes) + 1e-14 * sizes[0]
        matrix[np.ix_(present, present)] = axes * np.sqrt(len(rows)) / np.where(real, sizes, 1)
        rows = rows @ matrix
    return Whitened((rows * kept).reshape(given.shape), matrix / scale[:, None], offset)


def _chosen(shape: tuple[int, ...], demos: Demonstrations, state: Any) -> tuple[Any, ...]:
    """An index of some of the observed choices' features. The fit checks the rows later."""
    rows = np.flatnonzero(demos.counted)
    rows = rows[:: 1 + 2 * (len(rows) // _FEW)]
    columns = [state, demos.action]
    if demos.task is not None and len(shape) > 3:
        columns.insert(0, demos.task)
    places = zip(columns, shape[-1 - len(columns) : -1], strict=True)
    return ..., *(np.asarray(x)[rows].clip(0, n - 1) for x, n in places), slice(None)


def _allowed(mdp: MDP) -> np.ndarray:
    """`[S, A]` or `[S, 1]`: false where no task may act so, and features have no effect."""
    allowed, ended = fetched(mdp.reward) > -np.inf, fetched(mdp.terminal)
    if mdp.action_prior is not None:
        allowed = allowed & (fetched(mdp.action_prior) > 0)
    if allowed.ndim == 2:  # Or many goals would each take a table.
        ended = ended.reshape(-1, mdp.n_states).all(0)
    allowed = allowed & ~ended[..., None]
    return allowed.reshape(-1, *allowed.shape[-2:]).any(0)


def _typical(rows: np.ndarray, otherwise: Any) -> np.ndarray:
    """`[F]`: a power of 2 near the size of the entries that are not 0, so dividing is exact."""
    sizes = [np.abs(column[column != 0]) for column in rows.T]
    middle = np.array([np.median(x[:: 1 + len(x) // _FEW]) if x.size else np.nan for x in sizes])
    return np.where(np.isnan(middle), otherwise, 2 ** np.round(np.log2(middle)))


def _offset(
    features: np.ndarray, chosen: np.ndarray, matters: np.ndarray, mdp: MDP, options: Options
) -> np.ndarray:
    """What all choices share, if that changes no policy.

    It is the most ordinary row, so that features which were collinear or sparse stay so.
    """
    can_end = (x is not None and fetched(x).any() for x in (mdp.terminal, mdp.terminated))
    if options.horizon != 1 and (options.undiscounted or any(can_end)):
        return np.zeros(features.shape[-1])
    middle = np.median(chosen, 0)
    distance = np.abs(features - middle) @ (1 / _typical(chosen - middle, _typical(chosen, 1)))
    distance = np.where(matters, distance, np.inf)
    if options.horizon == 1:  # Only the actions of one state are ever compared.
        return np.take_along_axis(features, distance.argmin(-1)[..., None, None], -2)
    *tasks, _, _, size = features.shape
    nearest = distance.reshape(*tasks, -1).argmin(-1)[..., None, None]
    return np.take_along_axis(features.reshape(*tasks, -1, size), nearest, -2)[..., None, :]
