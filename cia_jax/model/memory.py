"""Refusing work that cannot fit, before any of it is done."""

import math
import os
from typing import Any

import jax

from ..numerics.unstable import is_traced

# Anything smaller fits, and is not worth asking the system about.
_SMALL = 2**28


def host_bytes() -> float:
    """The memory of this machine, or infinity where the system does not say."""
    known = hasattr(os, "sysconf")
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if known else math.inf


def card_bytes() -> int | None:
    """What JAX may use of one accelerator. None on a CPU, whose devices share the host's memory."""
    limits = [(device.memory_stats() or {}).get("bytes_limit", 0) for device in jax.local_devices()]
    return min(limits) if all(limits) else None


def describe(n_bytes: float) -> str:
    """A size such as "1.2 GB"."""
    for unit in ("bytes", "kB", "MB", "GB", "TB", "PB"):
        if n_bytes < 1000:
            return f"{n_bytes:.3g} {unit}"
        n_bytes /= 1000
    return f"{n_bytes:.3g} EB"


def require_memory(n_bytes: float, what: str) -> None:
    """Raises `ValueError` if `what`, which the host builds, needs more memory than it has."""
    if n_bytes > _SMALL:
        _require(n_bytes, what, host_bytes(), "")


def require_device_memory(n_bytes: float, what: str, inputs: Any) -> None:
    """The same for what JAX computes from `inputs`, on the devices that they are spread over."""
    if n_bytes <= _SMALL:
        return
    leaves = [x for x in jax.tree.leaves(inputs) if isinstance(x, jax.Array)]
    count, card = max(map(_shards, leaves), default=1), card_bytes()
    if card is None or any(map(_is_kept_off_cards, leaves)):
        _require(n_bytes, what, host_bytes() * min(count, jax.process_count()), "")
    else:
        spare = ". Shard a batch axis to use the others" * (count < jax.device_count())
        where = " on one device" if count == 1 else f" on {count} devices"
        _require(n_bytes, what, count * card, where + spare)


def _shards(x: jax.Array) -> int:
    """The number of parts that `x` is cut into, or may be."""
    if is_traced(x):
        return max(jax.typeof(x).sharding.mesh.size, 1)
    return max(x.size // max(math.prod(x.sharding.shard_shape(x.shape)), 1), 1)


def _is_kept_off_cards(x: jax.Array) -> bool:
    return not is_traced(x) and next(iter(x.devices())).platform != jax.default_backend()


def _require(n_bytes: float, what: str, available: float, where: str) -> None:
    if n_bytes > available:
        raise ValueError(
            f"{what} would need {describe(n_bytes)} of memory, and there is"
            f" {describe(available)}{where}"
        )
