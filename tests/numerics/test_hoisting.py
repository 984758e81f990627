import jax
import jax.numpy as jnp
import numpy as np

from cia_jax.numerics.hoisting import hoisted


def run(weight, temperature, wrap):
    def body(x, _):
        return jnp.tanh(x + temperature * jnp.log(weight)[:, None]), None

    start = jnp.zeros((len(weight), len(temperature)))
    return jax.lax.scan(wrap(body, start, None), start, length=3)[0].sum()


GIVEN = np.float32([0.5, 2, 3]), np.float32([0.1, 0.2])


def test_a_small_constant_leaves_the_loop_and_a_large_one_stays():
    text = str(jax.make_jaxpr(lambda *xs: run(*xs, hoisted))(*GIVEN))
    before, inside = text.split("scan[")
    assert " log " in before and " log " not in inside
    assert "f32[3,2] = mul" in inside


def test_values_and_derivatives_are_unchanged():
    for transform in (lambda f: f, jax.grad, jax.hessian):
        ours, plain = (
            transform(lambda w, wrap=wrap: run(w, GIVEN[1], wrap))(GIVEN[0])
            for wrap in (hoisted, lambda body, *_: body)
        )
        np.testing.assert_allclose(ours, plain, rtol=1e-6)
