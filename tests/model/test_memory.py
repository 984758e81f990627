"""The memory check, on machines that are only described."""

import types

import jax
import numpy as np
import pytest

import cia_jax as cia
from cia_jax.forward import sweeps
from cia_jax.model import memory

GB = 10**9


@pytest.fixture
def machine(monkeypatch):
    def describe(cards, card_bytes, host_bytes=64 * GB):
        card = types.SimpleNamespace(memory_stats=lambda: {"bytes_limit": card_bytes})
        monkeypatch.setattr(jax, "local_devices", lambda: [card] * cards)
        monkeypatch.setattr(jax, "device_count", lambda: cards)
        monkeypatch.setattr(memory, "host_bytes", lambda: host_bytes)

    return describe


def forty_gigabytes(temperature):
    return cia.solve(cia.examples.random_mdp(24, 2), temperature=temperature, horizon=10**8)


def test_four_cards_do_not_hold_what_is_not_sharded(machine):
    machine(4, 12 * GB)
    with pytest.raises(ValueError, match=r"40 GB .* 12 GB on one device\. Shard"):
        forty_gigabytes(np.ones(4, "f"))


def test_they_do_hold_what_is(machine):
    machine(4, 12 * GB)
    mesh = jax.sharding.AbstractMesh((4,), ("batch",), (jax.sharding.AxisType.Auto,))
    sharding = jax.NamedSharding(mesh, jax.P("batch"))
    plan = jax.eval_shape(forty_gigabytes, jax.ShapeDtypeStruct((4,), "f", sharding=sharding))
    assert plan.batch_shape == (4,)


def test_a_table_on_the_host_is_not_held_to_a_cards_memory(machine):
    machine(1, 6 * GB, host_bytes=16 * GB)
    memory.require_memory(8 * GB, "a table")
    with pytest.raises(ValueError, match="there is 16 GB"):
        memory.require_memory(17 * GB, "a table")
    with pytest.raises(ValueError, match=r"there is 6 GB on one device$"):
        memory.require_device_memory(8 * GB, "a plan", ())


def test_a_sweep_takes_larger_groups_on_a_larger_card(machine):
    sizes = []
    for card in (4 * GB, 80 * GB):
        machine(1, card)
        sizes.append(sweeps._group_size(10**7, 1500))
    assert sizes == [100, 1500]
