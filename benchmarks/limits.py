"""What a program's loops may ask of a GPU. Each check yields the limits that are broken.

A small kernel costs little more than its launch. At a conditional, or the condition of a loop
whose length depends on the data, the host waits for the device to finish and reads a flag.
"""

from .hlo import repeating

STEP, SWEEP = "backward_step", "iteration"
KERNELS_A_STEP, SWEEPS_A_FLAG = 6, 8


def backward_steps(loops):
    # A transposed step keeps the scope's name, but is the gradient's forward pass.
    return [x for x in repeating(loops, STEP) if "transpose(" not in x.instruction.op_name]


def with_share_of_block(loop):
    """The launches of one pass, with its share of those that the loop around it makes."""
    shared = loop.outer.body.launches(inner_loops=False) if loop.outer else 0
    return loop.body.launches() + shared / (loop.trips or 1)


def sweeps_a_flag(loop):
    """How many passes run between two reads of a flag, at the least."""
    if any(x.conditionals or not x.trips for x in loop.nest()):
        return 1
    return loop.trips


def check_constants(loops):
    """For the loops that make one pass a step. A fallback's branch is seldom taken."""
    for loop in loops:
        if names := [x.name for x in loop.recomputed() if x in loop.body.instructions]:
            yield f"{loop.instruction.name} recomputes constants: {', '.join(names)}"


def check_horizon(loops, conditionals_a_step=0, kernels_a_step=KERNELS_A_STEP):
    steps = backward_steps(loops)
    if not steps:
        yield f"no loop has a body under the scope {STEP!r}"
    # What an allowed conditional guards is a fallback, which most steps skip.
    rare = {x for step in steps for inner in step.inner if inner.in_branch for x in inner.nest()}
    for loop in loops:
        name, allowed = loop.instruction.name, conditionals_a_step * (loop in steps)
        if loop in steps and (count := loop.body.launches()) > kernels_a_step:
            yield f"a step of {name} launches {count} kernels, and the limit is {kernels_a_step}"
        if loop not in rare and loop.conditionals > allowed:
            yield f"{name} holds {loop.conditionals} conditionals, and the limit is {allowed}"
        if loop not in rare and loop.trips is None:
            yield f"the length of {name} depends on the data"
    # JAX writes a gradient's forward pass, by transposing, and leaves a few small constants in it.
    innermost = [x for x in loops if x in steps or not (x.inner or x in rare)]
    yield from check_constants(x for x in innermost if "transpose(" not in x.instruction.op_name)


def check_no_horizon(loops):
    sweeps = repeating(loops, SWEEP)
    if not sweeps:
        yield f"no loop has a body under the scope {SWEEP!r}"
    for loop in sweeps:
        if (count := sweeps_a_flag(loop)) < SWEEPS_A_FLAG:
            name = loop.instruction.name
            yield f"{name} reads a flag once in {count} sweeps, and the limit is {SWEEPS_A_FLAG}"
    yield from check_constants(sweeps)
