"""Checking that the sides of a workload agree, and then timing them in turn."""

import dataclasses
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

# Sampled figures may differ by this many standard errors, since hundreds are compared in one run.
STANDARD_ERRORS = 5
WITHOUT_JIT = "cia_jax, without jit"


@dataclasses.dataclass
class Side:
    """One way of doing a workload. `read`, which is not timed, makes arrays of what `run` gives."""

    name: str
    run: Callable
    compile_seconds: float | None = None
    working_bytes: int | None = None
    read: Callable = lambda result: result


@dataclasses.dataclass
class Workload:
    """Our side first. All must match it, or `truth`, to `atol` plus `rtol` of the largest entry.

    Each array of a result is judged by itself. For samples, `statistic` gives means and their
    standard errors, and only what sampling cannot explain counts as a difference.
    """

    sides: list[Side]
    rtol: float = 1e-4
    atol: float = 0.0
    floor_seconds: float | None = None
    table_bytes: int | None = None
    truth: np.ndarray | None = None
    statistic: Callable | None = None
    clean_up: Callable = lambda: None


def compiled(name, function, *arguments):
    """A jitted side. Its inputs are arguments, so that no side has them folded away."""
    arguments = jax.device_put(arguments)
    jax.clear_caches()  # Making the inputs may have traced parts of the function.
    start = time.perf_counter()
    program = jax.jit(function).lower(*arguments).compile()
    seconds, memory = time.perf_counter() - start, program.memory_analysis()
    working = memory.temp_size_in_bytes + memory.output_size_in_bytes
    return Side(name, lambda: program(*arguments), seconds, working)


def eager(name, function, *arguments):
    arguments = jax.device_put(arguments)
    return Side(name, lambda: function(*arguments))


def mean_and_error(samples):
    samples = np.asarray(samples, float)
    return samples.mean(-1), samples.std(-1, ddof=1) / np.sqrt(samples.shape[-1])


def timed(run):
    start = time.perf_counter()
    result = jax.block_until_ready(run())
    return time.perf_counter() - start, result


def best_of(run, repeats=3):
    return min(timed(run)[0] for _ in range(repeats + 1))


def gap_and_scale(found, expected, xp):
    # Equal infinities agree, so they are never subtracted. A NaN is given its own test because
    # a compiled maximum may drop it.
    same = found == expected
    gap = abs(xp.where(same, 0, found) - xp.where(same, 0, expected))
    scale = xp.where(xp.isfinite(expected), abs(expected), 0).max()
    return xp.where(xp.isnan(gap), xp.inf, gap).max(), scale


def compare(found, expected):
    """The largest gap and the largest finite entry. Tables on a device are reduced there."""
    if np.shape(found) != np.shape(expected):
        raise AssertionError(f"the shapes {np.shape(found)} and {np.shape(expected)} differ")
    if isinstance(found, jax.Array) and isinstance(expected, jax.Array):
        return map(float, jax.jit(gap_and_scale, static_argnums=2)(found, expected, jnp))
    return map(float, gap_and_scale(np.asarray(found), np.asarray(expected), np))


def gaps(found, expected):
    pairs = zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True)
    return [tuple(compare(*pair)) for pair in pairs]


def difference(workload, side, found, expected):
    """The largest gap between two results. It raises if any is more than the workload allows."""
    if workload.statistic:
        (found, error), (expected, other_error) = found, expected
        slack = STANDARD_ERRORS * np.hypot(error, other_error)
        found = found - np.clip(found - expected, -slack, slack)
    each = gaps(found, expected)
    for gap, scale in each:
        if not gap <= workload.atol + workload.rtol * scale:
            source = workload.sides[0].name if workload.truth is None else "the truth"
            raise AssertionError(f"{side.name} differs from {source} by {gap} in {scale}")
    return max(gap for gap, _ in each)


def measure(workload, rounds=3):
    """For each side: its first call, its best repeat, and how many times slower than ours it is."""

    def run(side):
        seconds, result = timed(side.run)
        result = side.read(result)
        return seconds, workload.statistic(result) if workload.statistic else result

    jax.clear_caches()  # So that a first call never profits from making the inputs.
    rows, ours = [], None
    for side in workload.sides:
        first, result = run(side)
        ours = result if ours is None else ours
        truth = ours if workload.truth is None else workload.truth
        rows.append(
            {
                "side": side.name,
                "seconds": np.inf if rounds else None,
                "first_call_seconds": first + (side.compile_seconds or 0),
                "compile_seconds": side.compile_seconds,
                "working_bytes": side.working_bytes,
                "difference": difference(workload, side, result, truth),
            }
        )
        del result, truth
    repeatable = not any(gap for gap, _ in gaps(run(workload.sides[0])[1], ours))
    del ours
    # In turn, so that a noisy spell falls on every side. Quick sides repeat for a while.
    for _ in range(rounds):
        for side, row in zip(workload.sides, rows, strict=True):
            spent = 0.0
            while spent < 0.3:
                seconds = timed(side.run)[0]
                spent, row["seconds"] = spent + seconds, min(row["seconds"], seconds)
    for row in rows:
        row["ratio"] = row["seconds"] / rows[0]["seconds"] if rounds else None
    extra = {"floor_seconds": workload.floor_seconds, "table_bytes": workload.table_bytes}
    return {"sides": rows, "repeats_exactly": repeatable, **extra}
