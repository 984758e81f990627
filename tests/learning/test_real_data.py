"""Published estimates, from the scripts that the manual shows."""

import numpy as np
import pytest

from docs.scripts import borlange, rust_bus


def check(fit, dtype, log_likelihood, estimate, **errors):
    assert fit.converged
    assert fit.params.dtype == dtype
    assert (np.abs(fit.params - np.array(estimate)) < 0.02 * np.array(errors["hessian"])).all()
    np.testing.assert_allclose(fit.params, estimate, rtol=1e-3)
    np.testing.assert_allclose(fit.log_likelihood, log_likelihood, rtol=1e-6)
    for kind, published in errors.items():
        # Half a unit in the last published place, where that is more than 0.1%.
        np.testing.assert_allclose(fit.standard_errors(kind), published, rtol=1e-3, atol=5e-5)


def test_bus_engines(data, dtype):
    fit = rust_bus.estimate(*rust_bus.load(data / "rust_bus.csv"))
    check(
        fit,
        dtype,
        -163.58428,
        [10.07494, 2.29309],
        hessian=[1.35126, 0.55384],
        bhhh=[1.58153, 0.63828],
    )


@pytest.mark.slow
def test_borlange_routes(data, dtype):
    check(
        borlange.estimate(*borlange.load(data / "borlange")),
        dtype,
        -6302.929,
        [-2.4941, -0.9331, -0.4111, -4.4588],
        hessian=[0.0644, 0.0263, 0.0103, 0.1128],
        sandwich=[0.0980, 0.0297, 0.0127, 0.1140],
    )
