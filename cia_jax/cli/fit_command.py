"""`cia-jax fit`."""

from collections.abc import Callable
from typing import Any

import numpy as np

import cia_jax as cia

from .. import display
from ..io.choices import CHOICES, Choices, choices_in
from ..io.delimited import MissingColumns, Schema, read_table
from ..io.paths import PATHS, paths_in
from ..io.spelling import resembles
from ..io.table import Table
from ..learning.counts import ImpossibleChoiceError
from ..learning.history import in_words
from ..model.names import name_key, quoted
from . import destinations, parsing, terminal
from .flags import FitFlags
from .request import Request


def run(flags: FitFlags) -> None:
    destinations.check(flags, flags.choices)
    if flags.tasks == "subjects" and (flags.features or flags.paths):
        raise ValueError(
            "--tasks subjects estimates one temperature each, and no --features or --paths"
        )
    table, are_paths = _read(flags)
    request = Request.of(flags, discount=1 if are_paths else None)
    features = _features(flags, request, are_paths)
    if request.single("fit")[0] == 0:
        raise ValueError("a fit needs a temperature above 0")
    if are_paths:
        paths, rows = paths_in(table, request.model)
        choices = Choices(*paths)
    else:
        choices = choices_in(table, request.model, request.horizon, flags.tasks == "goals")
        rows = np.arange(len(table.rows))
    if flags.tasks == "subjects" and (are_paths or choices.tasks is None):
        raise ValueError(f"{flags.choices} needs columns 'action' and 'task', to name the subjects")
    if flags.pass_through and not are_paths:
        raise ValueError("--pass-through is for paths, which say where each trip stopped")
    if flags.types and "episode" not in table:
        raise ValueError(f"{flags.choices} has no column 'episode' to say which rows share a type")
    request.describe(fitted=features)
    if are_paths:
        trips = np.unique(paths.demonstrations.episode)
        ending = "may pass" if flags.pass_through else "end at"
        terminal.facts(
            paths=f"{flags.choices} is read as paths: {len(trips):,} trips, which {ending} their"
            f" goals, {len(paths.goals):,} in all"
        )
    try:
        with display.progress("fitting") as report:
            result = _estimate(
                request, features, choices, flags, lambda *at: report(note=in_words(*at))
            )
    except ImpossibleChoiceError as error:
        row, reason = rows[error.row], error.reason.replace("pass_through", "--pass-through")
        if are_paths:
            table.fail(row, "state", f"is followed by a move {reason}")
        state, action = (quoted(table.columns[key][row]) for key in ("state", "action"))
        place = table.place(row, "action")
        raise ValueError(f"{place}: state {state} takes action {action}, {reason}") from None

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


def _read(flags: FitFlags) -> tuple[Table, bool]:
    """The table, and whether it holds paths."""
    headers = parsing.columns(flags.choice_columns, "--choice-columns")

    def read(schema: Schema) -> Table:
        return read_table(flags.choices, schema, headers, flags.decimal, flags.encoding)

    if flags.paths or headers.get("action", "") is None:
        return read(PATHS), True
    try:
        table = read(CHOICES)
    except MissingColumns as error:
        has_episodes = name_key(headers.get("episode") or "episode") in map(name_key, error.header)
        misnamed = "action" in headers or any(resembles(title, "action") for title in error.header)
        if error.missing != ["action"] or misnamed or not has_episodes:
            raise
        return read(PATHS), True
    if "episode" in table and (table.columns["action"] == "").any():
        row = int((table.columns["action"] == "").argmax())
        table.fail(row, "action", "is empty; if the table lists paths, add --paths")
    return table, False


def _features(flags: FitFlags, request: Request, are_paths: bool) -> list[str]:
    """Those to estimate. For paths on a table, they are by default all that have no weight."""
    asked = parsing.names(flags.features)
    if are_paths and not (asked or flags.learn_temperature) and request.model.layout is None:
        asked = [name for name in request.model.features if name not in request.weights]
    if not (asked or flags.learn_temperature):
        raise ValueError("say what to estimate: --features NAME,... or --learn-temperature")
    if flags.types and (flags.learn_temperature or not asked):
        raise ValueError(
            "--types gives each type its own --features weights, at a fixed temperature"
        )
    return list(dict.fromkeys(map(request.model.feature_name, asked)))


def _estimate(
    request: Request, features: list[str], choices: Choices, flags: FitFlags, progress: Callable
) -> "cia.Fit":
    temperature, settings = request.single("fit")
    (demos, tasks), model, names = choices, request.model, None
    if tasks is not None and flags.tasks == "goals":
        model = model.with_tasks(tasks, pass_through=flags.pass_through)
    elif tasks is not None:
        names = [f"temperature of {subject}" for subject in tasks]
    fixed = {name: weight for name, weight in request.weights.items() if name not in features}
    mdp, start = model.weighted(fixed), [request.weights.get(name, 0.0) for name in features]
    if not features:
        return cia.fit_temperature(
            mdp, demos, init=temperature, names=names, progress=progress, **settings
        )
    if not flags.learn_temperature:
        settings["temperature"] = temperature
        # `fit_reward` knows best where to look for a finite start, but averages over outcomes.
        averages = settings["backup"] == "soft" and request.risk is None
        if averages or not set(features) & set(model.outcome_features):
            stacked = model.stack(features)
            return cia.fit_reward(
                mdp,
                stacked,
                demos,
                init=start,
                types=flags.types,
                names=features,
                progress=progress,
                **settings,
            )
    if flags.types:
        raise ValueError(
            "--types cannot fit a feature that differs between the outcomes of an action, with"
            " --backup exact or --risk"
        )

    def plan(params: Any) -> "cia.Plan":
        weights = fixed | {name: params[i] for i, name in enumerate(features)}
        return cia.solve(model.weighted(weights), **({"temperature": params[-1]} | settings))

    names = [*features, *["temperature"] * flags.learn_temperature]
    start += [temperature] * flags.learn_temperature
    return cia.fit_model(plan, np.array(start), demos, names=names, progress=progress)
