"""Refusing work that cannot fit, before any of it is done."""

import os

import jax


def capacity() -> int | None:
    """The bytes that the default backend's devices hold together, where the system says."""
    limits = [(device.memory_stats() or {}).get("bytes_limit", 0) for device in jax.local_devices()]
    if all(limits):
        return sum(limits) * jax.process_count()
    if hasattr(os, "sysconf"):
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") * jax.process_count()
    return None


def describe(n_bytes: float) -> str:
    """A size such as "1.2 GB"."""
    for unit in ("bytes", "kB", "MB", "GB", "TB", "PB"):
        if n_bytes < 1000:
            return f"{n_bytes:.3g} {unit}"
        n_bytes /= 1000
    return f"{n_bytes:.3g} EB"


def require_memory(n_bytes: float, what: str) -> None:
    """Raises `ValueError` if `what` needs more memory than there is."""
    available = capacity() if n_bytes > 2**28 else None
    if available is not None and n_bytes > available:
        raise ValueError(
            f"{what} would need {describe(n_bytes)} of memory, and there is {describe(available)}"
        )
