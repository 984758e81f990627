"""`cia-jax fit`."""

from typing import Any

import numpy as np

import cia_jax as cia

from ..io.choices import CHOICES, Choices, choices_in
from ..io.delimited import read_table
from ..learning.counts import ImpossibleChoiceError
from ..model.names import quoted
from . import destinations, parsing, terminal
from .flags import FitFlags
from .request import Request


def run(flags: FitFlags) -> None:
    destinations.check(flags, flags.choices)
    asked = parsing.names(flags.features)
    if not (asked or flags.learn_temperature):
        raise ValueError("say what to estimate: --features NAME,... or --learn-temperature")
    if flags.tasks == "subjects" and asked:
        raise ValueError("--tasks subjects estimates one temperature each, and no --features")
    if flags.types and (flags.learn_temperature or not asked):
        raise ValueError(
            "--types gives each type its own --features weights, at a fixed temperature"
        )
    request = Request.of(flags)
    if request.single("fit")[0] == 0:
        raise ValueError("a fit needs a temperature above 0")
    features = list(dict.fromkeys(map(request.model.feature_name, asked)))
    headers = parsing.columns(flags.choice_columns, "--choice-columns")
    table = read_table(flags.choices, CHOICES, headers, flags.decimal, flags.encoding)
    choices = choices_in(table, request.model, request.horizon, flags.tasks == "goals")
    if flags.tasks == "subjects" and choices.tasks is None:
        raise ValueError(f"{flags.choices} has no column 'task' to name the subjects")
    if flags.types and "episode" not in table:
        raise ValueError(f"{flags.choices} has no column 'episode' to say which rows share a type")
    request.describe(fitted=features)
    try:
        result = _estimate(request, features, choices, flags)
    except ImpossibleChoiceError as error:
        state, action = (quoted(table.columns[key][error.row]) for key in ("state", "action"))
        place = table.place(error.row, "action")
        raise ValueError(f"{place}: state {state} takes action {action}, {error.reason}") from None

    summary = result.summary(kind=flags.errors)
    columns = {
        "parameter": np.array(summary.names, dtype=object),
        "estimate": summary.estimate,
        "standard_error": summary.standard_error,
    }
    terminal.table(columns | {"95% from": summary.lower, "to": summary.upper})
    terminal.say(
        f"log-likelihood {summary.log_likelihood:.6f} over {summary.n_choices:,.10g} choices; "
        f"{flags.errors} standard errors"
    )
    if not result.converged:
        raise ValueError(f"the fit did not converge: {result.message}")
    for note in summary.notes:
        terminal.say(f"note: {note}")
    destinations.save(
        flags, lambda: columns, lambda: cia.plot.fit(result, kind=flags.errors), request.caption
    )


def _estimate(
    request: Request, features: list[str], choices: Choices, flags: FitFlags
) -> "cia.Fit":
    temperature, settings = request.single("fit")
    (demos, tasks), model, names = choices, request.model, None
    if tasks is not None and flags.tasks == "goals":
        model = model.with_tasks(tasks)
    elif tasks is not None:
        names = [f"temperature of {subject}" for subject in tasks]
    fixed = {name: weight for name, weight in request.weights.items() if name not in features}
    mdp, start = model.weighted(fixed), [request.weights.get(name, 0.0) for name in features]
    if not features:
        return cia.fit_temperature(mdp, demos, init=temperature, names=names, **settings)
    if not flags.learn_temperature:
        settings["temperature"] = temperature
        # `fit_reward` knows best where to look for a finite start, but averages over outcomes.
        averages = settings["backup"] == "soft" and request.risk is None
        if averages or not set(features) & set(model.outcome_features):
            stacked = model.stack(features)
            return cia.fit_reward(
                mdp, stacked, demos, init=start, types=flags.types, names=features, **settings
            )
    if flags.types:
        raise ValueError(
            "--types cannot fit a feature that differs between the outcomes of an action, with"
            " --backup exact or --risk"
        )

    def plan(params: Any) -> "cia.Plan":
        weights = fixed | {name: params[i] for i, name in enumerate(features)}
        return cia.solve(model.weighted(weights), **({"temperature": params[-1]} | settings))

    if flags.learn_temperature:
        return cia.fit_model(
            plan, np.array([*start, temperature]), demos, names=[*features, "temperature"]
        )
    return cia.fit_model(plan, np.array(start), demos, names=features)
