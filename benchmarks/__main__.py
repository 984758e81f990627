"""Runs every workload on the device that JAX finds, and prints ratios."""

import argparse
import contextlib
import functools
import json
import os
import platform
from importlib import metadata
from pathlib import Path

import jax

from . import fits, hard, sweeps
from .floor import ON_CPU, rates
from .measure import measure

WORKLOADS = {
    "sweep-soft": functools.partial(sweeps.sweep, "soft"),
    "sweep-exact": functools.partial(sweeps.sweep, "exact"),
    "dense-exact": sweeps.dense_exact,
    "many-models": sweeps.many_models,
    "gradient": sweeps.gradient,
    "single-tiny": functools.partial(sweeps.single, 5, 140),
    "single-large": functools.partial(sweeps.single, 500, 50),
    "hard": hard.hard,
}
FITS = {"bus-fit": fits.bus_fit, "route-fit": fits.route_fit}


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
        line = f"  {row['side']:48}{1e3 * row['seconds']:10.2f} ms{row['ratio']:8.2f} ×"
        line += f"   first call {row['first_call_seconds']:6.2f} s"
        if row["compile_seconds"] is not None:
            line += (
                f"   compile {row['compile_seconds']:5.2f} s{row['working_bytes'] / 1e6:8.0f} MB"
            )
        print(line, flush=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(WORKLOADS | FITS)}")
    parser.add_argument("--json", type=Path, default=Path("benchmark.json"), help="where to write")
    options = parser.parse_args()
    if unknown := set(options.names) - set(WORKLOADS | FITS):
        parser.error(f"there is no workload {min(unknown)}")
    report = {"machine": machine(), "workloads": {}}
    print(json.dumps(report["machine"]))
    for name in options.names or WORKLOADS | (FITS if ON_CPU else {}):
        if name in FITS and "CIA_JAX_DATA" not in os.environ:
            print(f"\n{name}: skipped, since CIA_JAX_DATA is not set (see CONTRIBUTING.md)")
            continue
        # So that a first call never profits from an earlier workload.
        jax.clear_caches()
        with jax.enable_x64(name in FITS):
            result = measure((WORKLOADS | FITS)[name](), rounds=1 if name in FITS else 3)
        report["workloads"][name] = result
        show(name, result)
        options.json.write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
