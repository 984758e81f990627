"""`cia-jax solve`."""

import numpy as np
import pandas as pd

import cia_jax as cia

from .. import display
from ..io.results import require_room_for_policy
from ..model.memory import require_memory
from . import destinations, terminal
from .flags import SolveFlags
from .request import Request


def run(flags: SolveFlags) -> None:
    destinations.check(flags)
    request = Request.of(flags)
    _require_room(request, flags)
    request.describe()
    with display.progress("solving"):
        plans = [
            cia.solve(request.mdp, temperature=request.temperatures, **request.settings(backup))
            for backup in request.backups
        ]
    _show(request, plans)
    destinations.save(
        flags,
        lambda: _table(request, plans),
        lambda: cia.plot.plans(plans, request.model),
        request.caption,
    )


def _require_room(request: Request, flags: SolveFlags) -> None:
    """A plan is far smaller than its reports, which would otherwise be refused after the work."""
    n_plans = len(request.backups) * len(request.temperatures)
    n_rows = n_plans * (request.horizon or 1) * request.model.slots.size
    require_memory(16 * n_rows, f"a policy of {n_rows:,} probabilities")
    if flags.out:
        require_room_for_policy(n_rows)
    if flags.plot:
        from ..plot.axes import require_panels

        require_panels(n_plans)


def _table(
    request: Request,
    plans: list["cia.Plan"],
    step: int | None = None,
    states: slice | np.ndarray = slice(None),
) -> pd.DataFrame:
    frames = []
    for plan in plans:
        frame = cia.policy_table(request.model, plan, step=step, states=states)
        frame.insert(0, "temperature", request.temperatures[frame.pop("member")])
        frame.insert(0, "backup", plan.backup)
        frames.append(frame)
    return pd.concat(frames, ignore_index=True)


def _show(request: Request, plans: list["cia.Plan"]) -> None:
    """One line for each state, with its likeliest actions."""
    step = None if request.horizon is None else 0
    n_plans, n_states = len(plans) * len(request.temperatures), request.mdp.n_states
    most = min(n_states, max(1, 2 * terminal.MOST_ROWS // n_plans))
    # Not every state may fit, so those in which episodes start come first.
    states = np.argsort(-np.asarray(request.mdp.initial), kind="stable")[:most]
    rows = _table(request, plans, step, states).drop_duplicates()
    groups = rows.groupby(["backup", "temperature", "state"], sort=False)
    lines = groups["value"].first().reset_index()
    lines["policy"] = [_likeliest(group) for _, group in groups]
    if len(plans) == 1:
        del lines["backup"]
    terminal.table(dict(lines.items()), aligned=["value"])
    if step is not None or most < n_states:
        when = "" if step is None else f" at step {step}"
        terminal.say(f"{most} of {n_states:,} states shown{when}; --out writes everything")
    if any(np.isneginf(np.asarray(plan.value)).mean() > 0.5 for plan in plans):
        terminal.say("a value of -inf means that no episode can end from there; see --goal")


def _likeliest(rows: pd.DataFrame, most: int = 4) -> str:
    rows = rows[rows["probability"] >= 0.005].nlargest(most + 1, "probability")
    parts = [f"{a}: {p:.0%}" for a, p in zip(rows["action"], rows["probability"], strict=True)]
    return ", ".join(parts[:most] + ["…"] * (len(parts) > most))
