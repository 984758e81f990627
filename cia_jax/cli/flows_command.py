"""`cia-jax flows`."""

import warnings

import numpy as np

import cia_jax as cia

from .. import display
from ..model.labelled import LabelledMDP
from ..model.names import quoted
from . import destinations, parsing, terminal
from .flags import FlowsFlags
from .request import Request

_SHOWN_ROWS = 10


def run(flags: FlowsFlags) -> None:
    destinations.check(flags, flags.demand)
    if flags.goal or flags.start:
        raise ValueError("flows takes no --goal or --start: DEMAND says where trips start and end")
    request = Request.of(flags, discount=1)
    temperature, settings = request.single("flows")
    headers = parsing.columns(flags.demand_columns, "--demand-columns")
    model, changed = request.model, _closed(request.model, flags.close or [])
    demand = cia.read_demand(
        flags.demand, model, columns=headers, decimal=flags.decimal, encoding=flags.encoding
    )
    request.describe()
    settings |= {"temperature": temperature, "pass_through": flags.pass_through}
    with display.progress("loading"):
        try:
            before = flows = cia.assign(changed, demand, request.weights, **settings)
        except cia.ConvergenceError as error:
            if not (str(error).startswith("no finite solution") and model.features):
                raise
            name = (
                "link_constant" if "link_constant" in model.features else next(iter(model.features))
            )
            raise ValueError(f"{error} Give costs with --weights, as in {name}=-1") from None
        if flags.close:
            with warnings.catch_warnings(action="ignore"):  # Closures only add to the unserved.
                before = cia.assign(model, demand, request.weights, **settings)

    links = flows.links
    if flags.close:
        links["change"] = links["flow"] - before.links["flow"]
    largest = np.argsort(-links.iloc[:, -1].abs().to_numpy(), kind="stable")[:_SHOWN_ROWS]
    terminal.table(dict(links.iloc[largest].items()), aligned=["flow", "change"])
    which = "whose flow changes most" if flags.close else "with the most flow"
    terminal.say(f"the {len(largest)} of {len(links):,} links {which}; --out writes them all")
    lost, total = flows.unserved, demand["trips"].sum()
    if len(lost):
        terminal.table(dict(lost.nlargest(_SHOWN_ROWS, "trips").items()))
    terminal.say(
        f"{total:,.10g} trips at temperature {temperature:g}; "
        f"{lost['trips'].sum():,.6g} have no route"
    )

    def draw() -> np.ndarray:
        if not flags.close:
            return cia.plot.flows(flows)
        from ..plot.axes import panels
        from ..plot.network_pictures import PANEL_SIZE

        axes = panels(None, 2, PANEL_SIZE)
        cia.plot.flows(flows, axes=axes[0])
        cia.plot.flow_change(before, flows, ax=axes[1])
        return axes

    destinations.save(flags, lambda: links, draw, request.caption)


def _closed(model: LabelledMDP, links: list[str]) -> LabelledMDP:
    for link in links:
        if len(ends := parsing.names([link])) not in (1, 2):
            raise ValueError(f"--close: {quoted(link)} is neither FROM,TO nor one state")
        model = model.without_link(*ends)
    return model
