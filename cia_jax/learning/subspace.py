"""The directions that matter at a point, when the parameters are too many for a Hessian.

They span a Krylov space, which holds Newton's step, and any direction of little or negative
curvature that the search has moved along or that a random vector has a share in.
"""

import numpy as np

from .objective import Derivatives, Objective, Point

_FEWEST, _MOST, _MOST_NUMBERS = 32, 400, 2**26


def krylov_space(
    objective: Objective, point: Point, start: np.ndarray, scale: np.ndarray
) -> tuple[np.ndarray, Derivatives, bool]:
    """A basis `[1, n, m]`, the derivatives along it, and whether it holds all that matters.

    It is orthonormal in units of `scale [n]`, in which the Hessian's diagonal is about the total
    count. This is the block Lanczos method, with each new vector orthogonalised against all others.
    """
    x, total = point.x[0], objective.sample.total[0]
    random = np.random.default_rng(0).standard_normal(len(x))
    travelled = np.stack([_unit(scale * (x - start[0])), _unit(scale * x)], 1)
    # The space grows until it solves `Hessian @ y = target` for each, to within its tolerance.
    wanted = point.gradient[0] / scale, travelled @ [1, 0.5], random
    targets, tolerances = np.stack([*map(_unit, wanted)], 1), [1e-2, 1e-3, 5e-3 / np.sqrt(len(x))]
    most = min(len(x), _MOST, max(_FEWEST, _MOST_NUMBERS // (len(x) + len(point.terms))))

    # Curvature below this share of the diagonal need not be told from 0.
    shift = max(1e-7, 30 * objective.eps)
    basis, products, found = np.zeros((len(x), 0)), np.zeros((len(x), 0)), []
    residuals, complete = np.hstack([targets, travelled]), False
    while not complete and basis.shape[1] < most:
        if not (new := _orthonormal(residuals, basis)[:, : most - basis.shape[1]]).size:
            break
        found.append(slopes := objective.along(point.x, (new / scale[:, None])[None]))
        product = (slopes.data + slopes.prior)[0] / (total * scale[:, None])
        basis, products = np.hstack([basis, new]), np.hstack([products, product])
        if not np.isfinite(product).all():
            break
        shifted = products + shift * basis
        solved = np.linalg.solve(basis.T @ shifted, basis.T @ targets)
        residuals = targets - shifted @ solved
        unsolved = np.linalg.norm(residuals, axis=0) > tolerances
        complete, residuals = not unsolved.any() or basis.shape[1] == len(x), residuals[:, unsolved]
    return (basis / scale[:, None])[None], Derivatives.joined(found), complete


def _unit(x: np.ndarray) -> np.ndarray:
    return x / (np.linalg.norm(x) or 1)


def _orthonormal(vectors: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """Columns that extend an orthonormal basis to span the vectors too."""
    known = basis.shape[1]
    for vector in vectors.T:
        rest = _unit(vector)
        for _ in range(2):  # Once is not enough in floating point.
            rest = rest - basis @ (basis.T @ rest)
        if np.linalg.norm(rest) > 1e-8:
            basis = np.column_stack([basis, _unit(rest)])
    return basis[:, known:]
