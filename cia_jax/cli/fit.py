"""`cia-jax fit`."""

from typing import Any

import numpy as np

import cia_jax as cia

from ..io.choices import CHOICES, Choices, choices_in
from ..io.delimited import read_table
from ..learning.counts import ImpossibleChoiceError
from ..model.names import quoted
from . import outputs, parsing, terminal
from .options import Fit
from .problem import Problem


def run(options: Fit) -> None:
    outputs.check(options, options.choices)
    asked = parsing.names(options.features)
    if not (asked or options.learn_temperature):
        raise ValueError("say what to estimate: --features NAME,... or --learn-temperature")
    if options.tasks == "subjects" and asked:
        raise ValueError("--tasks subjects estimates one temperature each, and no --features")
    problem = Problem.of(options)
    if problem.single("fit")[0] == 0:
        raise ValueError("a fit needs a temperature above 0")
    features = list(dict.fromkeys(map(problem.model.feature_name, asked)))
    headers = parsing.columns(options.choice_columns, "--choice-columns")
    table = read_table(options.choices, CHOICES, headers, options.decimal, options.encoding)
    choices = choices_in(table, problem.model, problem.horizon, options.tasks == "goals")
    if options.tasks == "subjects" and choices.tasks is None:
        raise ValueError(f"{options.choices} has no column 'task' to name the subjects")
    problem.describe(fitted=features)
    try:
        result = _estimate(problem, features, choices, options)
    except ImpossibleChoiceError as error:
        state, action = (quoted(table.columns[key][error.row]) for key in ("state", "action"))
        place = table.place(error.row, "action")
        raise ValueError(f"{place}: state {state} takes action {action}, {error.reason}") from None

    summary = result.summary(kind=options.errors)
    columns = {
        "parameter": np.array(summary.names, dtype=object),
        "estimate": summary.estimate,
        "standard_error": summary.standard_error,
    }
    terminal.table(columns | {"95% from": summary.lower, "to": summary.upper})
    terminal.say(
        f"log-likelihood {summary.log_likelihood:.6f} over {summary.n_choices:,.10g} choices; "
        f"{options.errors} standard errors"
    )
    if not result.converged:
        raise ValueError(f"the fit did not converge: {result.message}")
    for note in summary.notes:
        terminal.say(f"note: {note}")
    outputs.save(
        options, lambda: columns, lambda: cia.plot.fit(result, kind=options.errors), problem.caption
    )


def _estimate(problem: Problem, features: list[str], choices: Choices, options: Fit) -> "cia.Fit":
    temperature, settings = problem.single("fit")
    (demos, tasks), model, names = choices, problem.model, None
    if tasks is not None and options.tasks == "goals":
        model = model.with_tasks(tasks)
    elif tasks is not None:
        names = [f"temperature of {subject}" for subject in tasks]
    fixed = {name: weight for name, weight in problem.weights.items() if name not in features}
    mdp, start = model.weighted(fixed), [problem.weights.get(name, 0.0) for name in features]
    if not features:
        return cia.fit_temperature(mdp, demos, init=temperature, names=names, **settings)
    if not options.learn_temperature:
        settings["temperature"] = temperature
        # `fit_reward` knows best where to look for a finite start, but averages over outcomes.
        averages = settings["backup"] == "soft" and problem.risk is None
        if averages or not set(features) & set(model.outcome_features):
            stacked = model.stack(features)
            return cia.fit_reward(mdp, stacked, demos, init=start, names=features, **settings)

    def plan(params: Any) -> "cia.Plan":
        weights = fixed | {name: params[i] for i, name in enumerate(features)}
        return cia.solve(model.weighted(weights), **({"temperature": params[-1]} | settings))

    if options.learn_temperature:
        return cia.fit_model(
            plan, np.array([*start, temperature]), demos, names=[*features, "temperature"]
        )
    return cia.fit_model(plan, np.array(start), demos, names=features)
