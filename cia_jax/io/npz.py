"""Models saved by `numpy.savez` under the names of a constructor's arguments."""

import inspect
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ..model.labelled import LabelledMDP
from ..model.mdp import MDP
from ..model.memory import require_memory
from ..model.names import listed

_ABOUT = ("state_labels", "action_labels", "features", "feature_names")


def read_npz(path: str | Path) -> LabelledMDP:
    """Read the arguments of `MDP.from_dense`, `from_edges` or `from_successors`.

    The file may add `state_labels [S]`, `action_labels [A]`, `features [S, A, F]` and
    `feature_names [F]`. Pickled objects are never loaded.
    """
    with open(path, "rb") as file:
        try:
            if not zipfile.is_zipfile(file):
                raise ValueError("not an .npz archive")
            file.seek(0)
            with np.load(file, allow_pickle=False) as archive:
                require_memory(sum(item.file_size for item in archive.zip.infolist()), "its arrays")
                return _build({name: archive[name] for name in archive.files})
        except (ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise ValueError(f"{path}: {error}") from None


def _build(arrays: dict[str, Any]) -> LabelledMDP:
    states, actions, features, names = (arrays.pop(name, None) for name in _ABOUT)
    constructor: Callable[..., MDP]
    if "transitions" in arrays:
        constructor, required = MDP.from_dense, ["transitions"]
    elif "state" in arrays:
        constructor, required = MDP.from_edges, ["state", "action", "next_state"]
    else:
        constructor, required = MDP.from_successors, ["next_state", "probability"]
    if not all(name in arrays for name in required):
        raise ValueError(
            "expected arrays named 'transitions'; or 'next_state' and 'probability'; or 'state', "
            f"'action' and 'next_state'; found {listed(arrays)}"
        )
    known = [*inspect.signature(constructor).parameters, *_ABOUT]
    if unknown := [name for name in arrays if name not in known]:
        raise ValueError(f"array {listed(unknown)} is not one of {listed(known, len(known))}")
    counts = {name: arrays[name].item() for name in ("n_states", "n_actions") if name in arrays}
    mdp = constructor(**(arrays | counts))
    return LabelledMDP.of(
        mdp,
        None if states is None else _labels(states),
        None if actions is None else _labels(actions),
        features=None if features is None else _features(features, names, mdp),
    )


def _labels(array: np.ndarray) -> list[Any]:
    return (array.astype(str) if array.dtype.kind == "S" else array).ravel().tolist()


def _features(features: np.ndarray, names: np.ndarray | None, mdp: MDP) -> dict[str, np.ndarray]:
    if features.shape[:-1] != (mdp.n_states, mdp.n_actions):
        raise ValueError(
            f"features must be [{mdp.n_states}, {mdp.n_actions}, F], not {features.shape}"
        )
    if not np.isfinite(features).all():
        raise ValueError(f"features{np.argwhere(~np.isfinite(features))[0].tolist()} is not finite")
    count = features.shape[-1]
    labels = [f"feature_{i}" for i in range(count)] if names is None else _labels(names)
    if len(labels) != count or len(set(labels)) != count:
        raise ValueError(f"feature_names must be {count} different names, not {listed(labels)}")
    return {str(name): features[..., i].astype(float) for i, name in enumerate(labels)}
