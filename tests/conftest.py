import os
from pathlib import Path

import jax
import numpy as np
import pytest

# Compilation is nearly all of the tests' time, and this halves it. The benchmarks check the
# optimised code against independent results.
jax.config.update("jax_disable_most_optimizations", True)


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
