"""Compiling for an NVIDIA card: the one that JAX finds, or else an H100 known only on paper."""

import functools
import os
from importlib import metadata

import jax
from jax.experimental import topologies

# An H100 SXM's published figures, as XLA's GpuTargetConfigProto.
H100 = f"""
platform_name: "CUDA"
device_description_str: "NVIDIA H100"
runtime_version {{ major: 13 }}
dnn_version_info {{ major: 9 minor: 12 }}
gpu_device_info {{
  cuda_compute_capability {{ major: 9 }}
  clock_rate_ghz: 1.98
  core_count: 132
  fpus_per_core: 128

  device_memory_size: {79 << 30}
  memory_bandwidth: {3350 * 1000**3}
  l2_cache_size: {50 << 20}
  shared_memory_per_core: {228 << 10}
  shared_memory_per_block: {48 << 10}
  shared_memory_per_block_optin: {227 << 10}
  registers_per_core_limit: 65536
  registers_per_block_limit: 65536

  threads_per_core_limit: 2048
  threads_per_block_limit: 1024
  threads_per_warp: 32
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
}}
"""


def plug_in_is_installed():
    return any(name.startswith("jax_cuda") for name in metadata.packages_distributions())


@functools.cache
def target():
    """The device to compile for, and what to call it. Call this before JAX makes any array."""
    # Compiling needs none of the CUDA libraries whose absence stops the plug-in from loading.
    os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")
    try:
        card = jax.devices("cuda")[0]
    except RuntimeError:
        jax.config.update("jax_platforms", "cpu")
        jax.devices()
    else:
        return card, card.device_kind
    machine = topologies.get_topology_desc(platform="cuda", topology="1x1x1", target_config=H100)
    return machine.devices[0], "an H100 that is not present"


def optimised_text(function, *arguments):
    """The HLO that the card would run."""
    # A mesh, even of one device, compiles to a different program than a user's plain arrays do.
    single = getattr(jax.sharding, "make_single_device_sharding", None)
    on_card = (single or jax.sharding.SingleDeviceSharding)(target()[0])

    def placeholder(array):
        kind = jax.typeof(array)
        return jax.ShapeDtypeStruct(kind.shape, kind.dtype, sharding=on_card)

    return jax.jit(function).lower(*jax.tree.map(placeholder, arguments)).compile().as_text()
