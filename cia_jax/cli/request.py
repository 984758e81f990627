"""The planning problem that a command line describes."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ..model.labelled import LabelledMDP
from ..model.mdp import MDP
from ..model.names import listed
from . import parsing, sources, terminal
from .flags import Flags


@dataclass(frozen=True)
class Request:
    """A loaded model, with the settings that the flags and the model's defaults ask for."""

    name: str
    model: LabelledMDP
    weights: dict[str, float]
    temperatures: np.ndarray
    horizon: int | None
    discount: float | None
    backups: tuple[str, ...]
    prior: str | None  # None where the model has its own.
    risk: float | None
    steps: int | None

    @classmethod
    def of(cls, flags: Flags, discount: float | None = None) -> "Request":
        """`discount` is the command's own default, if it has one."""
        temperatures = parsing.temperatures(flags.temperatures)
        if flags.risk is not None and flags.backup != "soft":
            raise ValueError("--risk is for the soft backup only")
        source = sources.load(flags)
        model = source.model
        if batch := model.mdp.batch_shape:
            raise ValueError(f"{flags.model} holds a batch of models, {batch}; give one model")
        if flags.start:
            model = model.with_start(*flags.start)
        if flags.goal:
            model = model.with_goal(*flags.goal)
        weights = dict(source.weights)
        for name, weight in parsing.pairs(flags.weights, "--weights"):
            weights[model.feature_name(name)] = parsing.number(weight, "--weights")

        horizon = None
        if flags.horizon is not None or flags.discount is not None:
            horizon, discount = flags.horizon, flags.discount
        elif discount is None:
            horizon, discount = source.horizon, source.discount
        if horizon is None and discount is None:
            raise ValueError(
                f"{flags.model} needs --horizon, --discount or both; "
                "--discount 1 plans until the episode ends"
            )
        backups = ("soft", "exact") if flags.backup == "both" else (flags.backup,)
        if "exact" in backups and horizon is None and discount is not None and 0 <= discount < 1:
            raise ValueError(
                f"the exact backup has no stationary form with --discount {discount:g}; "
                "add --horizon, or use --backup soft"
            )
        prior: str | None = flags.prior
        if prior is None and model.mdp.action_prior is None:
            prior = "counting" if flags.backup == "soft" else "uniform"
        return cls(
            name=flags.model,
            model=model,
            weights=weights,
            temperatures=temperatures,
            horizon=horizon,
            discount=discount,
            backups=backups,
            prior=prior,
            risk=flags.risk,
            steps=source.steps if horizon is None else None,
        )

    @cached_property
    def mdp(self) -> MDP:
        return self.model.weighted(self.weights)

    def settings(self, backup: str) -> dict[str, Any]:
        """The arguments of `solve`, but for the model and the temperature."""
        shared = {name: getattr(self, name) for name in ("horizon", "discount", "prior", "risk")}
        return {"backup": backup, **shared}

    def single(self, command: str) -> tuple[float, dict[str, Any]]:
        """The temperature and the settings, for a command that follows one plan."""
        if len(self.temperatures) > 1:
            raise ValueError(f"{command} takes one temperature, not {len(self.temperatures)}")
        if len(self.backups) > 1:
            raise ValueError(f"{command} takes --backup soft or --backup exact, not both")
        return float(self.temperatures[0]), self.settings(self.backups[0])

    @property
    def caption(self) -> str:
        """What a picture needs in order to be understood away from its command."""
        prior = f"{self.prior or 'own'} prior"
        return ", ".join([Path(self.name).name, *self._given(), prior])

    def _given(self) -> list[str]:
        given = {"horizon": self.horizon, "discount": self.discount, "risk": self.risk}
        return [f"{name} {value:.12g}" for name, value in given.items() if value is not None]

    def describe(self, fitted: Collection[str] = ()) -> None:
        """Print what is about to run, with every default that it relies on."""
        mdp, device = self.model.mdp, jax.devices()[0]
        kind = "" if device.device_kind == device.platform else f" ({device.device_kind})"
        fixed = [f"{name}={w:g}" for name, w in self.weights.items() if name not in fitted]
        columns = [*self.model.features, *self.model.unusable]
        unused = [name for name in columns if name not in self.weights and name not in fitted]
        terminal.facts(
            model=f"{self.name}: {mdp.n_states:,} states, {mdp.n_actions:,} actions",
            device=f"{device.platform}{kind}, {jax.dtypes.canonicalize_dtype(float)}",
            plan=", ".join([f"{' and '.join(self.backups)} backup", *self._given()]),
            prior=self.prior or "the model's own",
            weights=", ".join(fixed),
            unused=f"{listed(unused)} (not in the reward)" if unused else "",
        )
