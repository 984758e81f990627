"""Runs every workload on the device that JAX finds, and prints ratios."""

import argparse
import contextlib
import json
import os
import platform
from collections.abc import Callable
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from . import fits, hard, stationary, sweeps
from .floor import ON_CPU, rates
from .measure import measure

SIZES = ("small", "large", "drawn")


class Entry(NamedTuple):
    """How to run a workload. With `span`, its small and large size, `build` takes a size."""

    build: Callable
    span: tuple[int, int] | None = None
    float64: bool = False
    needs_data: bool = False
    cpu_only: bool = False
    rounds: int = 3

    def sizes(self, seed):
        """Both ends, and one between them that is uniform in its logarithm."""
        small, large = self.span
        drawn = round(small * (large / small) ** np.random.default_rng(seed).random())
        # At a power of two, cache conflicts slow the baselines several times.
        sizes = [size + (size.bit_count() == 1) for size in (small, large, drawn)]
        return dict(zip(SIZES, sizes, strict=True))


FIT = {"float64": True, "needs_data": True, "cpu_only": True, "rounds": 1}
WORKLOADS = {
    "sweep-soft": Entry(partial(sweeps.sweep, "soft")),
    "sweep-exact": Entry(partial(sweeps.sweep, "exact")),
    "dense-exact": Entry(sweeps.dense_exact),
    "many-models": Entry(sweeps.many_models),
    "gradient": Entry(sweeps.gradient),
    "single-tiny": Entry(partial(sweeps.single, 5, 140)),
    "single-large": Entry(partial(sweeps.single, 500, 50)),
    "small": Entry(partial(stationary.bus, ()), (90, 300), float64=True),
    "small-batch": Entry(partial(stationary.bus, (30,)), (90, 300), float64=True),
    "life-cycle": Entry(stationary.life_cycle, (12_000, 118_000)),
    "corridor": Entry(stationary.corridor, (4_000, 400_000)),
    "shortest-path": Entry(stationary.shortest_path, tuple(stationary.MAPS), needs_data=True),
    "hard": Entry(hard.hard, (60, 190)),
    "bus-fit": Entry(fits.bus_fit, **FIT),
    "route-fit": Entry(fits.route_fit, **FIT),
}


def machine():
    versions = {"python": platform.python_version()}
    for name in ("cia-jax", "jax", "jaxlib", "numpy", "scipy", "quantecon", "mdpax", "econirl"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    processor, info = platform.processor(), Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else []:
        processor = line.split(":")[1].strip() if line.startswith("model name") else processor
    hardware = {
        "device": jax.devices()[0].device_kind,
        "processor": processor,
        "cores": os.cpu_count(),
    }
    return hardware | {"versions": versions, "rates": rates()}


def show(name, result):
    notes = []
    ours = result["sides"][0]
    if result["floor_seconds"]:
        notes.append(f"{result['floor_seconds'] / ours['seconds']:.0%} of the floor's speed")
    if result["table_bytes"]:
        notes.append(f"{ours['working_bytes'] / result['table_bytes']:.2f} tables of memory")
    if not result["repeats_exactly"]:
        notes.append("does not repeat exactly")
    print(f"\n{name}{': ' * bool(notes)}{', '.join(notes)}")
    for row in result["sides"]:
        line = f"  {row['side']:48}{1e3 * row['seconds']:10.2f} ms{row['ratio']:8.3g} ×"
        line += f"   first call {row['first_call_seconds']:6.2f} s"
        if row["compile_seconds"] is not None:
            line += (
                f"   compile {row['compile_seconds']:5.2f} s{row['working_bytes'] / 1e6:8.0f} MB"
            )
        print(line, flush=True)


def summary(results):
    """The ratio to the quickest rival and our first call, at each size and at their worst."""
    rows = {}
    for size, result in results.items():
        rivals = [row for row in result["sides"] if not row["side"].startswith("cia_jax")]
        rows[size] = {
            "ratio": min((row["ratio"] for row in rivals), default=None),
            "first_call_seconds": result["sides"][0]["first_call_seconds"],
        }
    worst = {
        "ratio": min((row["ratio"] for row in rows.values() if row["ratio"]), default=None),
        "first_call_seconds": max(row["first_call_seconds"] for row in rows.values()),
    }
    return rows | {"worst": worst}


def run(name, entry, wanted, seed):
    builds = {"fixed": entry.build}
    if entry.span:
        sizes = entry.sizes(seed)
        builds = {f"{key} ({sizes[key]:,})": partial(entry.build, sizes[key]) for key in wanted}
    results = {}
    for size, build in builds.items():
        # So that a first call never profits from an earlier workload.
        jax.clear_caches()
        with jax.enable_x64(entry.float64):
            results[size] = measure(build(), entry.rounds)
        show(f"{name}, {size}" if entry.span else name, results[size])
    rows = summary(results)
    if len(results) > 1:
        print(f"\n{name}, against the quickest rival")
        for size, row in rows.items():
            ratio = f"{row['ratio']:8.3g} ×" if row["ratio"] else " " * 10
            print(f"  {size:61}{ratio}   first call {row['first_call_seconds']:6.2f} s", flush=True)
    return {"sizes": results, "summary": rows}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(WORKLOADS)}")
    parser.add_argument("--json", type=Path, default=Path("benchmark.json"), help="where to write")
    parser.add_argument("--seed", type=int, default=0, help="draws each workload's third size")
    parser.add_argument("--size", action="append", choices=SIZES, help="run only these sizes")
    options = parser.parse_args()
    if unknown := set(options.names) - set(WORKLOADS):
        parser.error(f"there is no workload {min(unknown)}")
    if options.seed < 0:
        parser.error("--seed must not be negative")
    report = {"machine": machine(), "seed": options.seed, "workloads": {}}
    print(json.dumps(report["machine"]))
    for name in options.names or [n for n, e in WORKLOADS.items() if ON_CPU or not e.cpu_only]:
        if WORKLOADS[name].needs_data and "CIA_JAX_DATA" not in os.environ:
            print(f"\n{name}: skipped, since CIA_JAX_DATA is not set (see CONTRIBUTING.md)")
            continue
        report["workloads"][name] = run(name, WORKLOADS[name], options.size or SIZES, options.seed)
        options.json.write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
