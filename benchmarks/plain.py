"""What a user would write in ten lines: one scan with logsumexp."""

import jax
import jax.numpy as jnp
from jax.nn import logsumexp


def values(backup, next_state, probability, reward, temperature, horizon):
    """`[T+1, S]` for one model, which is dense if `next_state` is None."""

    def step(value, _):
        ahead = value if next_state is None else value[next_state]
        if backup == "exact":
            log_q = reward / temperature + logsumexp(ahead / temperature + jnp.log(probability), -1)
            value = temperature * (logsumexp(log_q, -1) - jnp.log(reward.shape[-1]))
            return value, value
        if next_state is None:
            q = reward + jnp.matmul(probability, value, precision="highest")
        else:
            q = reward + (probability * ahead).sum(-1)
        value = temperature * logsumexp(q / temperature, -1)
        return value, value

    last = jnp.zeros(len(reward), reward.dtype)
    return jnp.concatenate([jax.lax.scan(step, last, length=horizon, reverse=True)[1], last[None]])


def swept(backup, next_state, probability, reward, temperatures, horizon):
    return jax.vmap(lambda t: values(backup, next_state, probability, reward, t, horizon))(
        temperatures
    )
