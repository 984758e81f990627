"""Runs every workload on the device that JAX finds, and prints ratios."""

import argparse
import contextlib
import json
import os
import platform
import sys
import traceback
from functools import partial
from importlib import metadata
from pathlib import Path

import jax

from .floor import ON_CPU, rates
from .measure import measure
from .report import show, show_all, show_sizes, summary
from .workloads import SIZES, WORKLOADS, select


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


def run(name, entry, wanted, seed, rounds=None):
    """The workload's results, and the sizes at which it failed."""
    builds = {"fixed": entry.build}
    if entry.span:
        sizes = entry.sizes(seed)
        builds = {f"{key} ({sizes[key]:,})": partial(entry.build, sizes[key]) for key in wanted}
    results, failed = {}, {}
    for size, build in builds.items():
        title = f"{name}, {size}" if entry.span else name
        try:
            results[size] = run_once(
                build, entry.float64, entry.rounds if rounds is None else rounds
            )
        except Exception:
            # Time on a borrowed accelerator is too dear to lose the other workloads.
            failed[size] = traceback.format_exc()
            print(f"\n{title}: FAILED\n{failed[size]}", flush=True)
        else:
            show(title, results[size])
    rows = summary(results)
    if len(results) > 1:
        show_sizes(name, rows)
    return {"sizes": results, "summary": rows, "failed": failed}


def run_once(build, float64, rounds):
    with jax.enable_x64(float64):
        workload = build()
        try:
            return measure(workload, rounds)
        finally:
            workload.clean_up()


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    names = f"any of {', '.join(WORKLOADS)}; or a family, such as tiny"
    parser.add_argument("names", nargs="*", help=names)
    parser.add_argument("--json", type=Path, default=Path("benchmark.json"), help="where to write")
    parser.add_argument("--seed", type=int, default=0, help="draws each workload's third size")
    parser.add_argument("--size", action="append", choices=SIZES, help="run only these sizes")
    parser.add_argument("--rounds", type=int, help="of timing; 0 only checks that the sides agree")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.names if not select(name)]:
        parser.error(f"there is no workload {unknown[0]}")
    if min(options.seed, options.rounds or 0) < 0:
        parser.error("--seed and --rounds must not be negative")
    report = {"machine": machine(), "seed": options.seed, "workloads": {}}
    print(json.dumps(report["machine"]))
    chosen = [name for given in options.names for name in select(given)]
    for name in chosen or [n for n, e in WORKLOADS.items() if ON_CPU or not e.cpu_only]:
        if WORKLOADS[name].needs_data and "CIA_JAX_DATA" not in os.environ:
            print(f"\n{name}: skipped, since CIA_JAX_DATA is not set (see CONTRIBUTING.md)")
            continue
        settings = options.size or SIZES, options.seed, options.rounds
        report["workloads"][name] = run(name, WORKLOADS[name], *settings)
        options.json.write_text(json.dumps(report, indent=1))
    show_all(report["workloads"])
    return any(result["failed"] for result in report["workloads"].values())


if __name__ == "__main__":
    sys.exit(main())
