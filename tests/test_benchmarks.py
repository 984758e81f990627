"""The benchmarks' bookkeeping. Nothing here depends on a time."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import __main__ as runner
from benchmarks import hlo, limits
from benchmarks.measure import Side, Workload, mean_and_error, measure
from benchmarks.report import summary
from benchmarks.workloads import WORKLOADS, Entry, select


def test_no_size_is_a_power_of_two():
    found = [Entry(None, (4, 20)).sizes(seed) for seed in range(300)]
    assert {(sizes["small"], sizes["large"]) for sizes in found} == {(5, 20)}
    assert {sizes["drawn"] for sizes in found} == set(range(5, 21)) - {8, 16}


def test_the_worst_size_is_judged_against_its_quickest_rival():
    def result(first_call, **ratios):
        sides = {"cia_jax": 1, "cia_jax, without jit": 4} | ratios
        rows = [{"side": s, "ratio": r, "first_call_seconds": first_call} for s, r in sides.items()]
        return {"sides": rows}

    rows = summary({"small": result(1, a=9, b=2), "large": result(5, a=3, b=4)})
    assert rows["worst"] == {"ratio": 2, "without_jit": 0.5, "first_call_seconds": 5}


@pytest.mark.parametrize("array", [np.array, jnp.array])
@pytest.mark.parametrize("wrong", [[-np.inf, 2], [0, 1], [-np.inf, np.nan]])
def test_sides_must_agree_where_some_values_are_infinite(wrong, array):
    ours = Side("cia_jax", lambda: array([-np.inf, 1]))
    assert measure(Workload([ours, ours]), rounds=0)["sides"][1]["difference"] == 0
    with pytest.raises(AssertionError, match="theirs differs"):
        measure(Workload([ours, Side("theirs", lambda: array(wrong))]), rounds=0)


def test_a_large_array_does_not_excuse_a_small_one():
    sides = [Side("cia_jax", lambda: (1e9, 1.0)), Side("theirs", lambda: (1e9, 2.0))]
    with pytest.raises(AssertionError, match="theirs differs"):
        measure(Workload(sides), rounds=0)


def test_samples_must_agree_within_their_sampling_error():
    def compare(shift):
        ours, theirs = np.random.default_rng(0).normal(size=(2, 3, 10_000))
        sides = [Side("cia_jax", lambda: ours), Side("theirs", lambda: theirs + shift)]
        return measure(Workload(sides, statistic=mean_and_error), rounds=0)

    assert compare(0)["sides"][1]["difference"] < 1e-12
    with pytest.raises(AssertionError, match="theirs differs"):
        compare([[0], [0.15], [0]])


def test_a_failure_is_counted_and_the_rest_still_run(monkeypatch, tmp_path, capsys):
    def build(theirs):
        return Entry(lambda: Workload([Side("cia_jax", lambda: 1.0), Side("x", lambda: theirs)]))

    monkeypatch.setattr(runner, "machine", dict)
    monkeypatch.setitem(WORKLOADS, "wrong", build(2.0))
    monkeypatch.setitem(WORKLOADS, "right", build(1.0))
    options = ["--rounds=0", f"--json={tmp_path / 'out.json'}"]
    assert runner.main(["wrong", "right", *options])
    printed = capsys.readouterr().out
    assert printed.index("wrong: FAILED") < printed.index("\nright\n")
    assert not runner.main(["right", *options])


def test_a_name_picks_its_workload_before_its_family():
    assert select("sweep") == ["sweep"]
    assert select("tiny") == ["tiny-policy", "tiny-occupancy", "tiny-discounted"]


BLOCKS = """
%fused (a: f32[4], b: f32[4]) -> f32[4] {
  %a = f32[4]{0} parameter(0)
  %b = f32[4]{0} parameter(1)
  ROOT %sum = f32[4]{0} add(%a, %b), metadata={op_name="while/body/backward_step/add"}
}

%step (state: (s32[], f32[4], f32[4])) -> (s32[], f32[4], f32[4]) {
  %state = (s32[], f32[4]{0}, f32[4]{0}) parameter(0)
  %count = s32[] get-tuple-element(%state), index=0
  %value = f32[4]{0} get-tuple-element(%state), index=1
  %reward = f32[4]{0} get-tuple-element(%state), index=2
  %one = s32[] constant(1)
  %later = s32[] add(%count, %one)
  %gain = f32[4]{0} exponential(%reward)
  %better = f32[4]{0} fusion(%value, %gain), kind=kLoop, calls=%fused
  ROOT %next = (s32[], f32[4]{0}, /*index=2*/f32[4]{0}) tuple(%later, %better, %reward)
}

%block (carry: (s32[], f32[4], f32[4])) -> (s32[], f32[4], f32[4]) {
  %carry = (s32[], f32[4]{0}, f32[4]{0}) parameter(0)
  %zero = s32[] constant(0)
  %reset = s32[] copy(%zero)
  %row = f32[4]{0} get-tuple-element(%carry), index=1
  %paid = f32[4]{0} get-tuple-element(%carry), index=2
  %moved = f32[4]{0} negate(%row), metadata={op_name="while/body/backward_step/neg"}
  %start = (s32[], f32[4]{0}, f32[4]{0}) tuple(%reset, %moved, %paid)
  ROOT %steps = () while(%start), body=%step, backend_config={"known_trip_count":{"n":"4"}}
}

ENTRY %main (given: (s32[], f32[4], f32[4])) -> (s32[], f32[4], f32[4]) {
  %given = (s32[], f32[4]{0}, f32[4]{0}) parameter(0)
  ROOT %blocks = () while(%given), body=%block, backend_config={"known_trip_count":{"n":"15"}}
}
"""


def test_a_step_is_the_innermost_loop_around_its_scope():
    blocks, steps = loops = hlo.read_loops(BLOCKS)
    assert limits.backward_steps(loops) == [steps]
    assert (blocks.trips, steps.trips, blocks.body.launches()) == (15, 4, 14)
    assert (steps.body.launches(), limits.with_share_of_block(steps)) == (3, 3.5)


def test_a_recomputed_constant_breaks_a_limit_and_a_reset_counter_does_not():
    assert list(limits.check_horizon(hlo.read_loops(BLOCKS))) == [
        "steps recomputes constants: gain"
    ]


def test_a_seventh_kernel_breaks_a_limit():
    def broken(extra):
        kernels = "".join(f"  %more.{n} = f32[4]{{0}} sine(%value)\n" for n in range(extra))
        text = BLOCKS.replace("  %gain", kernels + "  %gain").replace("(%reward)", "(%value)")
        return list(limits.check_horizon(hlo.read_loops(text)))

    assert broken(3) == []
    assert broken(4) == ["a step of steps launches 7 kernels, and the limit is 6"]


def loops_of(function):
    # Arrays this large keep the CPU's compiler from joining a whole loop into one kernel.
    argument = jax.ShapeDtypeStruct((100_000,), "float32")
    return hlo.read_loops(jax.jit(function).lower(argument).compile().as_text())


def repeat(scope, function, count):
    step = jax.named_scope(scope)(function)
    return lambda x: jax.lax.fori_loop(0, count, lambda _, x: step(x), x)


def until_small(function):
    return lambda x: jax.lax.while_loop(lambda x: x[0] > 0.1, function, x)


def branching(x):
    return jax.lax.cond(x[0] > 0, jnp.sort, jnp.cos, x)


@pytest.mark.parametrize(
    ("function", "allowed", "message"),
    [
        (repeat("block", repeat("backward_step", jnp.sin, 5), 12), 0, None),
        (repeat("backward_step", branching, 60), 1, None),
        (repeat("backward_step", branching, 60), 0, "holds 1 conditionals"),
        (until_small(repeat("backward_step", jnp.sin, 5)), 0, "depends on the data"),
        (repeat("another_backward_step", jnp.sin, 60), 0, "no loop has a body under"),
    ],
)
def test_the_limits_of_a_horizon(function, allowed, message):
    broken = limits.check_horizon(loops_of(function), allowed)
    assert [message in line for line in broken] == [True] * bool(message)


@pytest.mark.parametrize(
    ("sweeps", "message"),
    [
        (repeat("iteration", jnp.sin, 8), None),
        (repeat("iteration", jnp.sin, 7), "once in 7 sweeps"),
        (repeat("iteration", branching, 8), "once in 1 sweeps"),
        (jax.named_scope("iteration")(jnp.sin), "once in 1 sweeps"),
        (jnp.sin, "no loop has a body under"),
    ],
)
def test_the_limits_of_no_horizon(sweeps, message):
    broken = limits.check_no_horizon(loops_of(until_small(sweeps)))
    assert [message in line for line in broken] == [True] * bool(message)
