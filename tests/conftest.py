import os
from pathlib import Path

import jax
import numpy as np
import pytest


# Compilation is nearly all of the tests' time, and these options cut it to a third. The slow tests
# run without them, and the benchmarks check optimised code against independent results.
def pytest_configure(config):
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        # Or the commands under test, here and in subprocesses, would write to the user's cache.
        os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
        jax.config.update("jax_enable_compilation_cache", False)
    if config.option.markexpr != "slow":
        jax.config.update("jax_disable_most_optimizations", True)
        if jax.__version_info__ < (0, 11) and "fusion_emitters" not in os.getenv("XLA_FLAGS", ""):
            flag = " --xla_cpu_use_fusion_emitters=false"
            os.environ["XLA_FLAGS"] = os.getenv("XLA_FLAGS", "") + flag


@pytest.fixture(scope="session")
def data():
    """The folder of real data. CONTRIBUTING.md says where each file comes from."""
    if "CIA_JAX_DATA" not in os.environ:
        missing = pytest.fail if "CI" in os.environ else pytest.skip
        missing("set CIA_JAX_DATA to the folder of real data described in CONTRIBUTING.md")
    return Path(os.environ["CIA_JAX_DATA"]).resolve()


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(params=[np.float32, np.float64], ids=["float32", "float64"])
def dtype(request):
    """Runs a test in each precision."""
    with jax.enable_x64(request.param is np.float64):
        yield request.param


@pytest.fixture(params=["dense", "successors", "edges"])
def storage(request):
    return request.param
