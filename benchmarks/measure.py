"""Checking that the sides of a workload agree, and then timing them in turn."""

import dataclasses
import time
from collections.abc import Callable

import jax
import numpy as np


@dataclasses.dataclass
class Side:
    """One way of doing a workload. `run` returns an array to compare."""

    name: str
    run: Callable
    compile_seconds: float | None = None
    working_bytes: int | None = None


@dataclasses.dataclass
class Workload:
    """Our side first. All must match it, or `truth`, to `atol` plus `rtol` of its largest entry."""

    sides: list[Side]
    rtol: float = 1e-4
    atol: float = 0.0
    floor_seconds: float | None = None
    table_bytes: int | None = None
    truth: np.ndarray | None = None


def compiled(name, function, *arguments):
    """A jitted side. Its inputs are arguments, so that no side has them folded away."""
    arguments = jax.device_put(arguments)
    start = time.perf_counter()
    program = jax.jit(function).lower(*arguments).compile()
    seconds, memory = time.perf_counter() - start, program.memory_analysis()
    working = memory.temp_size_in_bytes + memory.output_size_in_bytes
    return Side(name, lambda: program(*arguments), seconds, working)


def timed(run):
    start = time.perf_counter()
    result = jax.block_until_ready(run())
    return time.perf_counter() - start, result


def best_of(run, repeats=3):
    return min(timed(run)[0] for _ in range(repeats + 1))


def measure(workload, rounds=3):
    """For each side: its first call, its best repeat, and how many times slower than ours it is."""
    rows, ours = [], None
    for side in workload.sides:
        first, result = timed(side.run)
        ours = np.array(result) if ours is None else ours
        truth = ours if workload.truth is None else workload.truth
        differs = np.asarray(result) != truth  # Equal infinities agree.
        error = float(np.abs(np.asarray(result)[differs] - truth[differs]).max(initial=0))
        if not error <= workload.atol + workload.rtol * np.abs(truth[np.isfinite(truth)]).max():
            source = workload.sides[0].name if workload.truth is None else "the truth"
            raise AssertionError(f"{side.name} differs from {source} by {error}")
        del result
        rows.append(
            {
                "side": side.name,
                "seconds": np.inf,
                "first_call_seconds": first + (side.compile_seconds or 0),
                "compile_seconds": side.compile_seconds,
                "working_bytes": side.working_bytes,
                "difference": error,
            }
        )
    # In turn, so that a noisy spell falls on every side. Quick sides repeat for a while.
    for _ in range(rounds):
        for side, row in zip(workload.sides, rows, strict=True):
            spent = 0.0
            while spent < 0.3:
                seconds = timed(side.run)[0]
                spent, row["seconds"] = spent + seconds, min(row["seconds"], seconds)
    for row in rows:
        row["ratio"] = row["seconds"] / rows[0]["seconds"]
    repeatable = bool(np.array_equal(workload.sides[0].run(), ours))
    extra = {"floor_seconds": workload.floor_seconds, "table_bytes": workload.table_bytes}
    return {"sides": rows, "repeats_exactly": repeatable, **extra}
