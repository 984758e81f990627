"""Arrays that are spread over devices and hosts."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from .unstable import is_traced


def on_each_device(function: Callable, shared: Any, batched: Any, shape: tuple[int, ...]) -> Any:
    """`function(shared, batched)`, run by each device on its own part of the batch.

    This acts on meshes with explicit axes, as `jax.make_mesh` makes. Devices then never wait for
    each other, even in loops that end at different times. XLA itself partitions over other meshes.
    """
    mesh, axes = None, [None] * len(shape)
    for x in jax.tree.leaves(batched):
        sharding = jax.typeof(x).sharding
        for i, name in enumerate(tuple(sharding.spec)[: len(shape)]):
            if name is not None and name not in axes:
                mesh, axes[i] = sharding.mesh, axes[i] or name
    if mesh is None:
        return function(shared, batched)

    def spec(x: Array) -> PartitionSpec:
        return PartitionSpec(
            *(name if n > 1 else None for name, n in zip(axes, x.shape, strict=False))
        )

    specs = jax.tree.map(lambda _: PartitionSpec(), shared), jax.tree.map(spec, batched)
    with jax.sharding.use_abstract_mesh(mesh):
        operands = jax.reshard((shared, batched), specs)
        run = jax.shard_map(
            function, in_specs=specs, out_specs=PartitionSpec(*axes), check_vma=False
        )
        return run(*operands)


def everywhere(x: Array) -> Array:
    """`x` whole on every device of its mesh, if its sharding is explicit."""
    sharding = jax.typeof(x).sharding
    return jax.reshard(x, sharding.update(spec=PartitionSpec())) if any(sharding.spec) else x


def fetched(x: Any) -> np.ndarray:
    """`x` on the host. If it is spread over several, each of them must make this call."""
    if isinstance(x, Array) and not (x.is_fully_addressable or x.is_fully_replicated):
        assert isinstance(x.sharding, NamedSharding)
        x = jax.jit(_same, out_shardings=NamedSharding(x.sharding.mesh, PartitionSpec()))(x)
    return np.asarray(x)


def _same(x: Array) -> Array:
    return x


def spread_of(x: Any) -> NamedSharding | None:
    """The sharding of an array that lies on more than one device."""
    sharding = None if is_traced(x) else getattr(x, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) and sharding.num_devices > 1 else None


def placed(x: Array, sharding: NamedSharding) -> Array:
    """A traced `x` with this sharding."""
    constrain: Callable = (
        jax.reshard if sharding.mesh.explicit_axes else jax.lax.with_sharding_constraint
    )
    return constrain(x, sharding)
