"""A reward that is the model's own plus features times weights."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..model import checks
from ..model.mdp import MDP
from ..numerics.devices import fetched, spread_of
from ..planning.options import Options, batch_shape, options_of
from ..planning.plan import Plan
from ..planning.routed import suits_fits
from ..planning.solve import plan_of, solve
from .demonstrations import Demonstrations
from .estimand import nearby
from .whitening import whitened


@dataclasses.dataclass(frozen=True)
class LinearReward:
    """The optimiser's vector weighs `own` features, and `matrix` takes it to the user's weights."""

    mdp: MDP
    plan_options: dict[str, Any]
    options: Options
    features: np.ndarray
    used: np.ndarray
    """The same, or in a model with hubs `[..., E, 1, F]`: those of each outcome, and no padding."""
    own: Array
    matrix: np.ndarray
    offset: np.ndarray
    """What the user's features lost on the way, which changes no policy."""

    @classmethod
    def of(
        cls, mdp: MDP, features: Any, init: Any, demos: Demonstrations | None, plan_options: dict
    ) -> Self:
        """Checks the features, and whitens them if it is given the choices."""
        options = options_of(mdp, **plan_options)
        dtype = checks.float_type(options.temperature, features, init)
        spread, features = spread_of(features), fetched(checks.as_array("features", features))
        *_, size = shape = features.shape or (1,)
        n_actions = 1 if shape[-2:-1] == (1,) else mdp.n_actions
        axes = {"state": mdp.n_states, "action": n_actions, "feature": size}
        checks.require_shape("features", features, axes)
        used, links = features, None
        if mdp.has_hubs and mdp.is_edge_list and options.undiscounted and n_actions > 1:
            links = mdp.outcomes()[:2]
            used, axes = (
                features[..., *links, None, :],
                {"row": mdp.n_outcomes, "action": 1, "feature": size},
            )
        checks.checked("features", used, checks.FINITE, axes, dtype)
        own, matrix, offset = used, np.eye(size), np.zeros(size)
        if demos is not None:
            own, matrix, offset = whitened(used, mdp, options, demos, links)
        moved = jax.device_put(own.astype(dtype), spread)
        return cls(mdp, plan_options, options, features, used, moved, matrix, offset)

    def weights(self, x: Array) -> Array:
        """`[..., F]`: the user's weights, from traced vectors."""
        return jnp.matmul(x, self.matrix.T.astype(x.dtype), precision="highest")

    def vectors(self, weights: np.ndarray) -> np.ndarray:
        """The inverse of `weights`, for `[K, F]` on the host."""
        return np.linalg.solve(self.matrix, weights.T).T

    def model(self, x: Array) -> Plan:
        """The plan that a fit scores."""
        mdp, reward = self.mdp, (self.own * x).sum(-1)
        if self.used is self.features:
            mdp = mdp.replace(reward=mdp.reward + reward)
        else:
            own = 0 if mdp.outcome_reward is None else mdp.outcome_reward
            mdp = mdp.replace(outcome_reward=own + reward[..., 0])
        if suits_fits(mdp, options := options_of(mdp, **self.plan_options)):
            return plan_of(mdp, options)  # Its values are never all made, so they need not fit.
        return solve(mdp, **self.plan_options)

    def plan(self, weights: np.ndarray) -> Plan:
        """The plan that users get, for `[F]` weights, or `[K, F]` with types on its first axis.

        Its reward is summed in float64 on the host, where large terms can cancel.
        """
        dtype, temperature = self.own.dtype, fetched(self.options.temperature).min()
        # An offset whose rounding would change the policy is left out of the values.
        blurs = np.finfo(dtype).eps * np.abs(self.offset @ weights.T).max() > 1e-4 * temperature
        reward = (self.features - self.offset if blurs else self.features) @ weights.T
        if weights.ndim > 1:
            missing = len(batch_shape(self.mdp, self.options)) + 3 - reward.ndim
            reward = np.expand_dims(np.moveaxis(reward, -1, 0), tuple(range(1, 1 + missing)))
        mdp = self.mdp.replace(reward=(fetched(self.mdp.reward) + reward).astype(dtype))
        return plan_of(mdp, options_of(mdp, **self.plan_options))

    def starts(self, init: np.ndarray) -> Iterator[np.ndarray]:
        """Vectors from `init [1, F]` on, which make each feature a cost if that has no solution."""
        columns = self.used.reshape(-1, init.size).astype(float)
        typical = np.abs(columns).sum(0) / np.maximum(np.count_nonzero(columns, axis=0), 1)
        safer = -np.sign(columns.sum(0)) * fetched(self.options.temperature).mean()
        safer /= np.where(typical, typical, 1)
        # A feature of both signs is a gain somewhere, whatever its weight, so it is first left out.
        pure = (columns.min(0) >= 0) | (columns.max(0) <= 0)
        directions = [safer * pure, safer] if 0 < pure.sum() < len(pure) else [safer]
        return map(self.vectors, nearby(init, *directions))
