"""Reading the loops of a compiled program from XLA's text."""

import dataclasses
import functools
import re
from collections.abc import Iterator

# These only name buffers or steer the host.
NO_KERNEL = {
    *("parameter", "constant", "bitcast", "tuple", "get-tuple-element"),
    *("opt-barrier", "after-all", "add-dependency", "while", "conditional"),
}
LINE = re.compile(r"\s+(ROOT )?%(\S+) = (.+?) ([a-z][\w-]*)\((.*?)\)(,.*)?$")


@dataclasses.dataclass(eq=False)
class Instruction:
    name: str
    shape: str
    opcode: str
    operands: list["Instruction"]
    attributes: str
    position: int | None = None
    """Of a parameter among the others, or of an element in its tuple."""
    called: list["Computation"] = dataclasses.field(default_factory=list)
    """A loop's body, a conditional's branches, or the inside of a fusion."""

    def attribute(self, pattern):
        found = re.search(pattern, self.attributes)
        return found and found[1]

    @property
    def op_name(self):
        return self.attribute(r'op_name="(.*?)"') or ""

    @property
    def is_launched(self):
        awaits = self.opcode.endswith("-done")
        return not (self.opcode in NO_KERNEL or awaits or '"AllocateBuffer"' in self.attributes)

    def is_under(self, scope):
        """Whether it, or anything fused into it, was traced under this `jax.named_scope`."""
        fused = self.called[0].instructions if self.is_launched and self.called else []
        return scope in re.split(r"[/();]", self.op_name) or any(x.is_under(scope) for x in fused)

    def __str__(self):
        return f"{self.name}  {re.sub(r'{.*?}', '', self.shape)}  {self.op_name}"


@dataclasses.dataclass(eq=False)
class Computation:
    instructions: list[Instruction] = dataclasses.field(default_factory=list)
    root: Instruction | None = None

    def only(self, opcode):
        return [x for x in self.instructions if x.opcode == opcode]

    def inline(self, call):
        """Takes in the instructions of a call, and returns the one that is its result."""
        callee = call.called[0]
        given = {x: call.operands[x.position] for x in callee.only("parameter")}
        for x in callee.instructions:
            if x not in given:
                x.operands = [given.get(operand, operand) for operand in x.operands]
                self.instructions.append(x)
        return given.get(callee.root, callee.root)

    def with_branches(self) -> Iterator[Instruction]:
        for instruction in self.instructions:
            yield instruction
            for branch in instruction.called if instruction.opcode == "conditional" else []:
                yield from branch.with_branches()

    def launches(self, inner_loops=True):
        """A conditional counts as its cheapest branch, and a loop of unknown length as one pass."""
        count = sum(instruction.is_launched for instruction in self.instructions)
        for conditional in self.only("conditional"):
            count += min(branch.launches(inner_loops) for branch in conditional.called)
        for loop in map(Loop, self.only("while") if inner_loops else []):
            count += (loop.trips or 1) * loop.body.launches()
        return count


@dataclasses.dataclass(eq=False)
class Loop:
    instruction: Instruction
    outer: "Loop | None" = None
    in_branch: bool = False
    """Whether a conditional lies between this loop and the next one out."""

    @property
    def body(self):
        return self.instruction.called[0]

    @property
    def trips(self):
        """None if it depends on the data, so that the host reads a flag on each pass."""
        count = self.instruction.attribute(r'"known_trip_count":\s*{\s*"n":\s*"(\d+)"')
        return count and int(count)

    @property
    def conditionals(self):
        return sum(x.opcode == "conditional" for x in self.body.with_branches())

    @functools.cached_property
    def inner(self):
        return loops_in(self.body, self)

    def nest(self) -> Iterator["Loop"]:
        yield self
        for loop in self.inner:
            yield from loop.nest()

    def unchanged(self):
        """For each element of the state, whether the body hands it on as it came."""
        root = self.body.root
        if root.opcode != "tuple":
            return root.opcode == "parameter"
        return tuple(
            x.position == at and [source.opcode for source in x.operands] == ["parameter"]
            for at, x in enumerate(root.operands)
        )

    def recomputed(self):
        """The launches whose operands are the same on every pass."""
        found = []
        follow_constants(self.body, [self.unchanged()], found)
        resets = {x for loop in self.inner for x in loop.resets()}
        return [x for x in found if x not in resets]

    def resets(self) -> Iterator[Instruction]:
        """What starts the state that this loop overwrites, and so must run before it each time."""
        start, kept = self.instruction.operands[0], self.unchanged()
        if start.opcode != "tuple" or not isinstance(kept, tuple):
            return
        for source, is_kept in zip(start.operands, kept, strict=True):
            while source.opcode in ("bitcast", "get-tuple-element"):
                source = source.operands[0]
            if not is_kept:
                yield source


def follow_constants(computation, parameters, found):
    """Adds the constant launches to `found`. Constancy is a bool, or a tuple of them."""

    def whole(constancy):
        return all(map(whole, constancy)) if isinstance(constancy, tuple) else constancy

    known = {}
    for x in computation.instructions:
        given = tuple(known[operand] for operand in x.operands)
        known[x] = whole(given)
        if x.opcode == "parameter":
            known[x] = parameters[x.position]
        elif x.opcode == "tuple":
            known[x] = given
        elif x.opcode == "get-tuple-element" and isinstance(given[0], tuple):
            known[x] = given[0][x.position]
        elif x.opcode == "conditional":
            for branch, argument in zip(x.called, given[1:], strict=True):
                follow_constants(branch, [argument], found)
        elif x.is_launched and known[x]:
            found.append(x)


def loops_in(computation, outer=None):
    direct = set(computation.only("while"))
    return [
        Loop(x, outer, in_branch=x not in direct)
        for x in computation.with_branches()
        if x.opcode == "while"
    ]


def read_loops(text):
    """Every loop of a module, each before those inside it."""
    computations, instructions, entry = {}, {}, None
    for line in text.splitlines():
        if header := re.match(r"(ENTRY )?%(\S+) .*{$", line):
            current = computations[header[2]] = Computation()
            entry = current if header[1] else entry
        elif parts := LINE.match(line):
            is_root, name, shape, opcode, inside, attributes = parts.groups("")
            operands = [instructions[operand] for operand in re.findall(r"%([\w.-]+)", inside)]
            x = instructions[name] = Instruction(name, shape, opcode, operands, attributes)
            position = inside if opcode == "parameter" else x.attribute(r"^, index=(\d+)")
            x.position = position and int(position)
            keys = "body|calls|to_apply|true_computation|false_computation|branch_computations"
            listed = " ".join(re.findall(rf"\b(?:{keys})=({{.*?}}|%[\w.-]+)", attributes))
            x.called = [computations[callee] for callee in re.findall(r"%([\w.-]+)", listed)]
            if opcode == "call":
                x = instructions[name] = current.inline(x)
            else:
                current.instructions.append(x)
            current.root = x if is_root else current.root
    if entry is None:
        raise ValueError("the text has no ENTRY computation")
    return [loop for outermost in loops_in(entry) for loop in outermost.nest()]


def repeating(loops, scope):
    """The loops of which one pass is one run of the scope.

    XLA moves a scope's constant parts outwards, so only the innermost loop around it counts.
    """

    def holds(loop):
        inside = any(x.is_under(scope) for x in loop.body.with_branches())
        return inside and not loop.instruction.is_under(scope)

    return [loop for loop in loops if [x for x in loop.nest() if holds(x)] == [loop]]
