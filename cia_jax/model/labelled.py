"""A model together with the names that its user gives to states, actions and features."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from jax.typing import ArrayLike

from ..numerics.unstable import is_traced
from .grid import Grid
from .mdp import MDP
from .names import canonical, listed, name_key, quoted
from .network import Network

_CELL = re.compile(r"^\(?(\d+), *(\d+)\)?$")


@dataclass(frozen=True, eq=False)
class LabelledMDP:
    """What the readers return. Plan with `mdp`; the rest translates to and from its indices.

    Attributes:
        states: `[S]` labels.
        actions: the distinct action labels.
        slots: `[S, A]`. Action a of state s is `actions[slots[s, a]]`, or nothing where that is
            −1. A road network has thousands of action labels and still only a few columns.
        features: `[S, A]` by name, averaged over each action's outcomes.
        outcome_features: the features that differ between one action's outcomes, again by name,
            in the shape of `mdp.probability`.
        unusable: the columns that are not features, each with the reason.
        layout: the geometry, for pictures.
        numbered: whether an index also names its state or action, as in the built-in examples.
    """

    mdp: MDP
    states: np.ndarray
    actions: np.ndarray
    slots: np.ndarray
    features: Mapping[str, np.ndarray] = field(default_factory=dict)
    outcome_features: Mapping[str, np.ndarray] = field(default_factory=dict)
    unusable: Mapping[str, str] = field(default_factory=dict)
    layout: Grid | Network | None = None
    numbered: bool = False

    @classmethod
    def of(
        cls,
        mdp: MDP,
        states: Iterable[object] | None = None,
        actions: Iterable[object] | None = None,
        *,
        features: Mapping[str, np.ndarray] | None = None,
        outcome_features: Mapping[str, np.ndarray] | None = None,
        layout: Grid | None = None,
    ) -> "LabelledMDP":
        """Label a model whose states share their actions. A grid names both; numbers otherwise."""
        if layout is not None:
            states = layout.labels() if states is None else states
            actions = [move.name for move in layout.moves] if actions is None else actions
        shape = mdp.n_states, mdp.n_actions
        return cls(
            mdp,
            _label_array(states, mdp.n_states, "states"),
            _label_array(actions, mdp.n_actions, "actions"),
            np.broadcast_to(np.arange(mdp.n_actions), shape),
            features=features or {},
            outcome_features=outcome_features or {},
            layout=layout,
        )

    def find_states(self, labels: Iterable[object]) -> np.ndarray:
        """Each label's state, or −1. Labels match by their text, and `3,0` names a grid's cell."""
        names = [canonical(label) for label in labels]
        if isinstance(self.layout, Grid):
            names = [n if n in self._state_index else _CELL.sub(r"x\1y\2", n) for n in names]
        return np.array([self._state_index.get(name, -1) for name in names], dtype=int)

    def find_actions(self, labels: Iterable[object]) -> np.ndarray:
        """Each label's place in `actions`, or −1."""
        index = _index(self.actions, self.numbered)
        return np.array([index.get(canonical(label), -1) for label in labels], dtype=int)

    def state(self, label: object) -> int:
        """The index of the state with this label."""
        if (index := int(self.find_states([label])[0])) < 0:
            if isinstance(self.layout, Grid) and (cell := _CELL.fullmatch(canonical(label))):
                return self.layout.state(int(cell[1]), int(cell[2]))  # Says what is wrong.
            raise ValueError(f"no state is named {quoted(label)}; there are {listed(self.states)}")
        return index

    def feature_name(self, name: str) -> str:
        """The feature that `name` means, whatever its case and spaces."""
        for known in self.features:
            if name_key(known) == name_key(name):
                return known
        for known, reason in self.unusable.items():
            if name_key(known) == name_key(name):
                raise ValueError(reason)
        raise ValueError(f"no feature is named {quoted(name)}; there are {listed(self.features)}")

    def stack(self, names: Iterable[str]) -> np.ndarray:
        """`[S, A, F]`, as `fit_reward` takes them."""
        return np.stack([self.features[self.feature_name(name)] for name in names], axis=-1)

    def weighted(self, weights: Mapping[str, ArrayLike]) -> MDP:
        """The model with each feature times its weight added to the reward. Weights may be traced.

        A feature of outcomes joins `outcome_reward`, so the exact backup and `risk` see it whole.
        """
        rewards: dict[str, Any] = {}
        for name, weight in weights.items():
            name = self.feature_name(name)
            of_outcomes = name in self.outcome_features
            target = "outcome_reward" if of_outcomes else "reward"
            term = weight * (self.outcome_features if of_outcomes else self.features)[name]
            so_far = rewards.get(target, getattr(self.mdp, target))
            if isinstance(term, np.ndarray) and so_far is not None and not is_traced(so_far):
                so_far = np.asarray(so_far)  # Added on the host, where nothing has to compile.
            rewards[target] = term if so_far is None else so_far + term
        return self.mdp.replace(**rewards) if rewards else self.mdp

    def with_start(self, *labels: object) -> "LabelledMDP":
        """Begin episodes in these states, each as likely as the others."""
        start = self._mask(labels)
        return replace(self, mdp=self.mdp.replace(initial=start / start.sum()))

    def with_goal(self, *labels: object) -> "LabelledMDP":
        """End episodes in these states too. On a map or network, begin only where routes do."""
        return self._ending_in(self._mask(labels))

    def with_tasks(self, goals: Iterable[object]) -> "LabelledMDP":
        """A batch of models, each with one of `goals`, for choices made with different goals."""
        return self._ending_in(np.stack([self._mask([goal]) for goal in goals]))

    def _ending_in(self, goal: np.ndarray) -> "LabelledMDP":
        terminal = goal | np.asarray(self.mdp.terminal)
        changes = {"terminal": terminal}
        if goal.ndim == 1:
            start = np.asarray(self.mdp.initial, dtype=float) * ~terminal
            if self.layout is not None:
                start = start * self.layout.reaching(goal)
            if not start.any():
                raise ValueError(f"no start leads to the goal {listed(self.states[goal])}")
            changes["initial"] = start / start.sum(axis=-1, keepdims=True)
        if isinstance(network := self.layout, Network) and not network.through.all():
            closed = np.zeros(goal.shape[:-1] + self.slots.shape, dtype=bool)
            closed[..., network.tail, network.action] = ~network.open_links(terminal)
            changes["reward"] = np.where(closed, -np.inf, self.mdp.reward)
        # On a map or network, a place with no route to the goal is no place to rest.
        can_rest = self.mdp.can_rest and self.layout is None
        return replace(self, mdp=replace(self.mdp.replace(**changes), can_rest=can_rest))

    def _mask(self, labels: Iterable[object]) -> np.ndarray:
        if not (states := [self.state(label) for label in labels]):
            raise ValueError("name at least one state")
        mask = np.zeros(len(self.states), dtype=bool)
        mask[states] = True
        return mask

    @cached_property
    def _state_index(self) -> dict[str, int]:
        return _index(self.states, self.numbered)


def _index(labels: np.ndarray, numbered: bool) -> dict[str, int]:
    index: dict[str, int] = {}
    for position, label in enumerate(labels):
        if index.setdefault(canonical(label), position) != position:
            raise ValueError(f"two different labels are both written {quoted(label)}")
    return {str(i): i for i in range(len(labels))} | index if numbered else index


def _label_array(labels: Iterable[object] | None, count: int, what: str) -> np.ndarray:
    # fromiter keeps a tuple, such as a graph's node, as one label.
    array = np.arange(count) if labels is None else np.fromiter(labels, dtype=object)
    if len(array) != count:
        raise ValueError(f"{what}: {len(array)} labels for a model with {count}")
    return array
