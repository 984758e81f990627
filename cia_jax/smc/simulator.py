"""A user's functions, checked and brought into one form."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from ..numerics.programs import Program
from ..numerics.records import record, static


class Outcome(NamedTuple):
    """One action tried once in one state."""

    state: Any
    reward: Array
    ended: Array
    terminal_value: Array
    guide: Array


@record
class Simulator:
    """Traced programs, so that a closure made afresh for each call compiles only once."""

    start: Any
    advance: Program
    """From (key, state, action, step) to an `Outcome`."""
    weights: Program
    """From a state to the prior's `[A]` weights."""
    n_actions: int = static()

    @classmethod
    def of(
        cls,
        key: Array,
        step: Callable,
        state: Any,
        n_actions: int,
        dtype: Any,
        *,
        action_prior: Callable,
        terminal_value: Callable | None,
        guide: Callable | None,
    ) -> Self:
        """Raises `ValueError` for a function that returns the wrong shapes."""
        named = {"action_prior": action_prior, "terminal_value": terminal_value, "guide": guide}
        for name, function in ({"step": step} | named).items():
            if not callable(function) and (function is not None or name == "step"):
                raise ValueError(f"{name} must be a function, not {type(function).__name__}")
        start = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), state)

        def advance(inputs: tuple) -> Outcome:
            key, state, action, now = inputs
            result = step(key, state, action)
            if not isinstance(result, tuple | list) or len(result) not in (2, 3):
                raise ValueError(
                    "step must return (next_state, reward) or (next_state, reward, ended)"
                )
            after = _like(start, result[0])
            last = terminal_value(after) if terminal_value else 0
            return Outcome(
                after,
                _shaped("step's reward", result[1], (), dtype),
                _shaped("step's ended", result[2] if len(result) == 3 else False, (), bool),
                _shaped("terminal_value's result", last, (), dtype),
                _shaped("guide's result", guide(after, now + 1) if guide else 0, (), dtype),
            )

        def weights(state: Any) -> Array:
            return _shaped("action_prior's result", action_prior(state), (n_actions,), dtype)

        whole = jax.ShapeDtypeStruct((), jnp.int32)
        return cls(
            start,
            Program.trace(advance, (key, start, whole, whole))[0],
            Program.trace(weights, start)[0],
            n_actions,
        )

    def try_all(self, key: Array, state: Any, step: Array) -> tuple[Outcome, Array]:
        """One outcome of every action, each field `[A, ...]`, and the actions' weights."""

        def one(key: Array, action: Array) -> Outcome:
            return self.advance((key, state, action, step))

        actions = jnp.arange(self.n_actions, dtype=jnp.int32)
        outcomes = jax.vmap(one)(jax.random.split(key, self.n_actions), actions)
        return outcomes, self.prior(state)

    def prior(self, state: Any) -> Array:
        """`[A]`: the weight of each action."""
        return self.weights(state)


def _shaped(name: str, x: Any, shape: tuple[int, ...], dtype: Any) -> Array:
    array = jnp.asarray(x)
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}, but must have shape {shape}")
    return array.astype(dtype)


def _like(start: Any, after: Any) -> Any:
    """The next state in the types of the first, where that loses no fraction."""
    trees: list[Any] = [jax.tree.structure(x) for x in (after, start)]
    if trees[0] != trees[1]:
        raise ValueError(f"step's next state is {trees[0]}, but state is {trees[1]}")

    def leaf(first: Array, later: Any) -> Array:
        later = jnp.asarray(later)
        if not jnp.can_cast(later.dtype, first.dtype, "same_kind"):
            raise ValueError(
                f"step's next state has type {later.dtype}, but state has type {first.dtype}"
            )
        return _shaped("step's next state", later, first.shape, first.dtype)

    return jax.tree.map(leaf, start, after)
