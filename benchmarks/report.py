"""Printing results. A ratio says how many times as long another side takes as ours."""

import math

from .measure import WITHOUT_JIT


def times(ratio):
    return f"{ratio:8.3g} ×" if ratio else " " * 10


def show(name, result):
    notes = []
    ours = result["sides"][0]
    if result["floor_seconds"] and ours["seconds"]:
        notes.append(f"{result['floor_seconds'] / ours['seconds']:.0%} of the floor's speed")
    if result["table_bytes"]:
        notes.append(f"{ours['working_bytes'] / result['table_bytes']:.2f} tables of memory")
    if not result["repeats_exactly"]:
        notes.append("does not repeat exactly")
    print(f"\n{name}{': ' * bool(notes)}{', '.join(notes)}")
    for row in result["sides"]:
        line = f"  {row['side']:48}"
        if row["seconds"]:
            line += f"{1e3 * row['seconds']:10.2f} ms{times(row['ratio'])}"
        line += f"   first call {row['first_call_seconds']:6.2f} s"
        if row["compile_seconds"] is not None:
            line += (
                f"   compile {row['compile_seconds']:5.2f} s{row['working_bytes'] / 1e6:8.0f} MB"
            )
        print(line, flush=True)


def least(ratios):
    return min(filter(None, ratios), default=None)


def summary(results):
    """Our ratios to the quickest rival and our first call, at each size and at their worst."""
    rows = {}
    for size, result in results.items():
        ratios = {row["side"]: row["ratio"] for row in result["sides"]}
        rival = least(ratio for side, ratio in ratios.items() if not side.startswith("cia_jax"))
        rows[size] = {
            "ratio": rival,
            "without_jit": rival / ratios[WITHOUT_JIT] if rival and WITHOUT_JIT in ratios else None,
            "first_call_seconds": result["sides"][0]["first_call_seconds"],
        }
    worst = {key: least(row[key] for row in rows.values()) for key in ("ratio", "without_jit")}
    worst["first_call_seconds"] = max((x["first_call_seconds"] for x in rows.values()), default=0)
    return rows | {"worst": worst}


def table(title, rows):
    print(f"\n{title:50}{'ratio':>10}{'without jit':>14}{'first call':>13}")
    for name, row in rows:
        ratios = f"{times(row['ratio'])}    {times(row['without_jit'])}"
        print(f"  {name:48}{ratios}{row['first_call_seconds']:11.2f} s", flush=True)


def show_sizes(name, rows):
    table(f"{name}, against the quickest rival", rows.items())


def show_all(workloads):
    rows = [(name, x["summary"]["worst"]) for name, x in workloads.items() if x["sizes"]]
    table("Every workload at its worst size", sorted(rows, key=lambda x: x[1]["ratio"] or math.inf))
    if failed := [name for name, result in workloads.items() if result["failed"]]:
        print(f"\n{len(failed)} failed: {', '.join(failed)}")
