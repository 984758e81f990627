"""Counts what each loop would launch on an NVIDIA GPU, and fails if that breaks a limit.

Nothing is run, so it needs no card: only JAX's CUDA plug-in and NVIDIA's compiler.
"""

import argparse
import itertools
import sys
from functools import partial

import jax
import numpy as np

import cia_jax as cia

from . import card, hlo, limits

HORIZON = 60
INSTALL = "pip install jax-cuda13-plugin=={} nvidia-cuda-nvcc nvidia-nvvm nvidia-cuda-runtime"


def field(name, mdp, temperature, **options):
    return getattr(cia.solve(mdp, temperature=temperature, **options), name)


def sweep(mdp, temperatures, **options):
    result = cia.sweep(mdp, temperatures, horizon=HORIZON, **options)
    return result.expected_return, result.entropy


def likelihood_gradient(mdp, temperature):
    row = np.arange(4 * HORIZON)
    demos = cia.Demonstrations(row % mdp.n_states, row % mdp.n_actions, step=row % HORIZON)

    def likelihood(reward):
        plan = cia.solve(mdp.replace(reward=reward), temperature=temperature, horizon=HORIZON)
        return cia.log_likelihood(plan, demos).sum()

    return jax.grad(likelihood)(mdp.reward)


WORKLOADS = {
    "values": partial(field, "value", horizon=HORIZON),
    "values-exact": partial(field, "value", horizon=HORIZON, backup="exact"),
    "policy": partial(field, "policy", horizon=HORIZON),
    "sweep": sweep,
    "sweep-exact": partial(sweep, backup="exact"),
    "likelihood": likelihood_gradient,
    "discounted": partial(field, "value", discount=0.95),
}
MODELS = {
    "grid": lambda: cia.examples.random_grid(61, 61),
    "dense": lambda: cia.examples.random_mdp(300, 4),
}
# The conditionals and kernels of the steps that need more than `limits` allows, so that they cannot
# grow. A dense exact backup must find a peak, and check for underflow before it skips its fallback.
# An exact sweep carries four rows, and XLA copies each.
OVER_THE_LIMIT = {
    ("values-exact", "dense"): (1, 8),
    ("sweep-exact", "grid"): (0, 8),
    ("sweep-exact", "dense"): (2, 11),
}
COLUMNS = "{:14}{:7}{:>13}{:>7}{:>10}{:>13}{:>14}{:>16}{:>12}"
HEADINGS = "workload,model,temperatures,loops,launches,with blocks,conditionals,data-dependent"


def report(name, model, count, verbose):
    """Prints one row of the table, and returns the limits that it breaks."""
    temperatures = np.geomspace(0.01, 10, count, dtype=np.float32)
    loops = hlo.read_loops(card.optimised_text(WORKLOADS[name], MODELS[model](), temperatures))
    if name == "discounted":
        steps, broken = hlo.repeating(loops, limits.SWEEP), limits.check_no_horizon(loops)
    else:
        allowed = OVER_THE_LIMIT.get((name, model), ())
        steps, broken = limits.backward_steps(loops), limits.check_horizon(loops, *allowed)
    figures = (
        len(loops),
        max((step.body.launches() for step in steps), default="-"),
        max((round(limits.with_share_of_block(step), 1) for step in steps), default="-"),
        sum(loop.conditionals for loop in loops),
        sum(loop.trips is None for loop in loops),
        sum(len(loop.recomputed()) for loop in loops),
    )
    print(COLUMNS.format(name, model, count, *figures), flush=True)
    for loop in loops if verbose else []:
        list_launches(loop, loop in steps)
    return [f"{name}, {model}, {count} temperatures: {limit}" for limit in broken]


def list_launches(loop, is_step):
    inside = f" in {loop.outer.instruction.name}" if loop.outer else ""
    passes = f"{loop.trips or 'any number of'} {'steps' if is_step else 'passes'}"
    print(f"  {loop.instruction.name}{inside}: {passes}")
    constant, always = loop.recomputed(), loop.body.instructions
    for x in loop.body.with_branches():
        if x.is_launched or x.opcode == "conditional":
            print(f"    {'(branch) ' * (x not in always)}{'(constant) ' * (x in constant)}{x}")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.launches", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(WORKLOADS)}")
    parser.add_argument("--model", action="append", choices=MODELS, help="only these models")
    parser.add_argument("--temperatures", action="append", type=int, help="64 and 2000 if unset")
    parser.add_argument("--verbose", action="store_true", help="list what each loop launches")
    options = parser.parse_args()
    if unknown := set(options.names) - set(WORKLOADS):
        parser.error(f"there is no workload {min(unknown)}")
    if not card.plug_in_is_installed():
        sys.exit(f"JAX's CUDA plug-in is missing: {INSTALL.format(jax.__version__)}")
    print(f"jax {jax.__version__}, compiling for {card.target()[1]}.")
    print("Launches are for one step or sweep. The last three columns add up all the loops.\n")
    print(COLUMNS.format(*HEADINGS.split(","), "recomputed"))
    cases = options.names or WORKLOADS, options.model or MODELS, options.temperatures or (64, 2000)
    broken = [x for case in itertools.product(*cases) for x in report(*case, options.verbose)]
    print("", *broken or ["Every limit holds."], sep="\n")
    return bool(broken)


if __name__ == "__main__":
    sys.exit(main())
