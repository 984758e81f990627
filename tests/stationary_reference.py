"""A reference for plans with no horizon that is accurate at every state, on that state's own scale.

Nothing here is shared with the library. It is policy iteration, with two precautions. Elimination
never pivots, so a state's sum is built only from the states that it can reach. And sums are refined
in extended precision, from differences of neighbours, so long episodes do not magnify rounding.
"""

import dataclasses
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph
from scipy.sparse.linalg import splu

WIDE = np.longdouble
# Gains below this share of a state's scale are rounding.
NOISE = 1000 * np.finfo(WIDE).eps
UNDERFLOW = 1e-290


class NoFiniteSolution(Exception):
    """A policy that never ends improves on one that does."""


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """A successor table `[S, A, K]`. Rows sum to exactly 1, and a reward of −inf forbids."""

    next_state: np.ndarray
    probability: np.ndarray
    reward: np.ndarray
    outcome_reward: np.ndarray
    terminated: np.ndarray
    terminal: np.ndarray
    terminal_value: np.ndarray

    @cached_property
    def allowed(self):
        return (self.reward > -np.inf) & self.probability.any(-1) & ~self.terminal[:, None]

    @cached_property
    def possible(self):
        return self.allowed[..., None] & (self.probability > 0)

    def weights(self, prior):
        count = np.maximum(self.allowed.sum(-1, keepdims=True), 1)
        return self.allowed.astype(WIDE) / {"counting": 1, "uniform": count}[prior]

    def ahead(self, going_on, stopping):
        """For each outcome, a figure of its next state: `stopping` if the episode ends there."""
        return np.where(self.terminated, stopping[self.next_state], going_on[self.next_state])

    def every_outcome(self, holds):
        return (holds | ~self.possible).all(-1)

    def action_values(self, value, discount):
        ahead = self.outcome_reward + WIDE(discount) * self.ahead(value, self.terminal_value)
        return np.where(self.allowed, self.reward + mean(self.probability, ahead), -np.inf)

    def action_scales(self, scale, discount):
        ahead = abs(self.outcome_reward) + discount * self.ahead(scale, abs(self.terminal_value))
        return finite(abs(self.reward) + mean(self.probability, ahead))

    def with_chosen_outcomes(self, weights):
        """The exact backup is the soft one of a model in which outcomes are actions too."""
        shape = len(self.terminal), -1
        unfolded = dataclasses.replace(
            self,
            next_state=self.next_state.reshape(*shape, 1),
            probability=self.possible.reshape(*shape, 1).astype(float),
            reward=self.reward.repeat(self.possible.shape[-1], 1),
            outcome_reward=self.outcome_reward.reshape(*shape, 1),
            terminated=self.terminated.reshape(*shape, 1),
        )
        return unfolded, (weights[..., None] * self.probability).reshape(shape)


def finite(x):
    return np.where(np.isfinite(x), x, 0)


def finite_size(x):
    return abs(finite(x))


def mean(probability, x):
    """Over the last axis. What has probability 0 has no say, even if it is infinite."""
    return (probability * np.where(probability > 0, x, 0)).sum(-1)


def log(x):
    return np.log(x, out=np.full_like(x, -np.inf), where=x > 0)


def largest_and_rest(x):
    """For `log1p`: where nothing else is earned, a chance of 1e-40 sets a state's whole scale."""
    x = np.sort(x)
    return x[..., -1], x[..., :-1]


def soft_max(q, weights, temperature, tie=0):
    """The value and the policy. At temperature 0, actions within `tie` of the best share."""
    q = np.where(weights > 0, q, -np.inf)
    best = q.max(-1)
    gap = q - finite(best)[..., None]
    shares = weights * (np.exp(gap / temperature) if temperature else gap >= -tie)
    top, rest = largest_and_rest(shares)
    top, rest = np.where(top > 0, top, 1), rest.sum(-1)
    bonus = np.log(top) + np.log1p(rest / top)
    return best + temperature * bonus, shares / (top + rest)[..., None]


def steps_to_end(model, actions, ends):
    """The fewest steps in which these actions can end the episode, or reach `ends`."""
    size, usable = len(ends), model.possible & actions[..., None]
    target = np.where(model.terminated | ends[model.next_state], size, model.next_state)
    links = np.ones(usable.sum()), (target[usable], np.nonzero(usable)[0])
    backwards = sparse.csr_matrix(links, shape=(size + 1, size + 1))
    return np.where(ends, 0, csgraph.dijkstra(backwards, indices=size, unweighted=True)[:size])


def resting_states(model, discount):
    """States that cannot reach any end, and from which nothing is ever gained or lost."""
    if discount < 1:
        return np.zeros_like(model.terminal)
    stranded = steps_to_end(model, model.allowed, model.terminal) == np.inf
    free = model.allowed & (model.reward == 0) & model.every_outcome(model.outcome_reward == 0)
    resting = stranded
    while True:
        stays = free & model.every_outcome(resting[model.next_state])
        if (stays.any(-1) >= resting).all():
            break
        resting = resting & stays.any(-1)
    if (stays != model.allowed)[resting].any():
        raise NotImplementedError("a state that may rest has other things to do")
    return resting


def safe_actions(model, discount, resting):
    """The actions that avoid −inf: ruin, and with no discount any risk of never ending."""
    can_stop = model.terminal_value > -np.inf
    ends, alive = (model.terminal & can_stop) | resting, np.ones_like(resting)
    while True:
        fine = model.ahead(alive, can_stop) & (model.outcome_reward > -np.inf)
        safe = model.allowed & model.every_outcome(fine)
        left = ends | safe.any(-1) if discount < 1 else steps_to_end(model, safe, ends) < np.inf
        if (left == alive).all():
            return safe & alive[:, None]
        alive = left


class Chain:
    """A policy run in a model. It stops at resting states, and wherever its row is all zeros."""

    def __init__(self, model, policy, discount, resting):
        policy = np.where(resting[:, None], 0, policy).astype(WIDE)
        self.acts = policy.any(-1)
        self.policy = policy / np.where(self.acts, policy.sum(-1), 1)[:, None]
        self.model, self.discount = model, WIDE(discount)
        flow = self.discount * self.policy[..., None] * model.probability
        self.ending = np.where(model.terminated, flow, 0)
        self.onward = flow - self.ending
        self.leak = np.where(self.acts, 1 - self.discount + self.ending.sum((1, 2)), 1)

    @cached_property
    def endless(self):
        """The states from which the episode never stops."""
        steps = steps_to_end(self.model, self.policy > 0, ~self.acts)
        return (steps == np.inf) & (self.discount == 1)

    @cached_property
    def _links(self):
        state = np.indices(self.onward.shape)[0]
        moves = (self.onward > 0) & (self.model.next_state != state)
        return state[moves], self.model.next_state[moves], self.onward[moves]

    def _totals(self, index, terms):
        totals = np.zeros(len(self.leak), WIDE)
        np.add.at(totals, index, terms)
        return totals

    @cached_property
    def _factors(self):
        here, there, flow = self._links
        size = len(self.leak)
        moves = sparse.csr_matrix((flow.astype(float), (here, there)), shape=(size, size))
        matrix = sparse.diags((self.leak + self._totals(here, flow)).astype(float)) - moves
        # The order only keeps the factors sparse.
        order = csgraph.reverse_cuthill_mckee(moves)
        part = csgraph.connected_components(moves, connection="strong")[1]
        order = order[np.argsort(part[order], kind="stable")]
        matrix = matrix.tocsr()[order][:, order].tocsc()
        factors = splu(matrix, "NATURAL", diag_pivot_thresh=0, options={"SymmetricMode": True})
        assert (factors.perm_r == factors.perm_c).all(), "the elimination pivoted"
        return order, factors

    def _refined(self, source, apply, transpose):
        order, factors = self._factors

        def roughly(b):
            x = np.empty(len(b), WIDE)
            x[order] = factors.solve(b[order].astype(float), transpose)
            return x

        x, size = roughly(source), abs(roughly(abs(source)))
        # Visits have no form in differences, so their residual is the less accurate.
        accuracy = NOISE / 100 if transpose == "N" else 1e-12
        for _ in range(50):
            correction = roughly(source - apply(x))
            x += correction
            if (abs(correction) <= accuracy * size + UNDERFLOW).all():
                return x
        raise ArithmeticError("the policy takes too many steps for the reference to resolve")

    def total(self, source):
        """From each state, the expected discounted sum of `source` `[S]`."""
        here, there, flow = self._links
        return self._refined(
            source, lambda x: self.leak * x + self._totals(here, flow * (x[here] - x[there])), "N"
        )

    def visits(self, initial):
        """Discounted visits to states and to actions. A resting state counts only its arrivals."""
        here, there, flow = self._links

        def net_outflow(x):
            moved = flow * x[here]
            return self.leak * x + self._totals(here, moved) - self._totals(there, moved)

        visits = self._refined(initial, net_outflow, "T")
        ended = self._totals(self.model.next_state, visits[:, None, None] * self.ending)
        return visits + ended, visits[:, None] * self.policy

    def _earned(self, of):
        model = self.model
        stop = of(model.terminal_value)
        paid = of(model.outcome_reward) + self.discount * model.ahead(np.zeros(len(stop)), stop)
        step = mean(self.policy, of(model.reward) + mean(model.probability, paid))
        return np.where(model.terminal, stop, step)

    def returns(self):
        """Each state's return, and its scale. These and the sums below are 0 at a dead end."""
        return self.total(self._earned(finite)), self.total(self._earned(finite_size))

    @cached_property
    def surprise(self):
        """The entropy of each state's own choice."""
        top, rest = largest_and_rest(self.policy)
        return -top * np.log1p(-rest.sum(-1)) - mean(rest, log(rest))

    def entropy(self):
        return self.total(self.surprise)

    def reward_derivative(self, tangent):
        """The change of each value as `reward` moves along `tangent` `[S, A]`, and its scale."""
        return self.total(mean(self.policy, tangent)), self.total(mean(self.policy, abs(tangent)))

    def temperature_derivative(self, weights):
        """The change of each value with the temperature, and its scale."""
        return tuple(map(self.total, self._bonus(weights)))

    def _bonus(self, weights):
        prior = log(weights)
        return [self.surprise + mean(self.policy, x) for x in (prior, abs(prior))]

    def value(self, weights, temperature):
        """What the policy earns from each state, with its entropy and prior, and the scale."""
        bonus, size = self._bonus(weights)
        return (
            self.total(self._earned(finite) + temperature * bonus),
            self.total(self._earned(finite_size) + temperature * size),
        )


class Solution(NamedTuple):
    value: np.ndarray
    scale: np.ndarray
    q: np.ndarray
    q_scale: np.ndarray
    policy: np.ndarray
    resting: np.ndarray
    chain: Chain
    """What the plan believes will happen. For the exact backup, its actions are outcomes."""
    weights: np.ndarray
    """The prior on the actions of `chain`."""


def solve(model, *, temperature, discount, prior, backup="soft"):
    """Growth raises `NoFiniteSolution` where a better policy never ends, and otherwise fails."""
    weights, temperature = model.weights(prior), WIDE(temperature)
    if backup == "soft":
        return _policy_iteration(model, weights, temperature, discount)
    assert discount == 1
    best = _policy_iteration(*model.with_chosen_outcomes(weights), temperature, discount)
    shape = model.probability.shape
    q, luck = soft_max(best.q.reshape(shape), model.probability, temperature)
    q_scale = mean(luck, best.q_scale.reshape(shape))
    policy = _shared_policy(q, q_scale, weights, temperature)
    return best._replace(q=q, q_scale=q_scale, policy=policy)


def _shared_policy(q, q_scale, weights, temperature):
    of_best = np.take_along_axis(q_scale, q.argmax(-1)[:, None], -1)
    return soft_max(q, weights, temperature, tie=2 * NOISE * (q_scale + of_best))[1]


def _first_policy(model, safe, ends):
    """The safe action most likely to come nearer to an end, which makes ending certain."""
    steps = steps_to_end(model, safe, ends)
    nearer = model.ahead(steps, np.zeros(len(steps))) < steps[:, None, None]
    chance = np.where(safe, mean(model.probability, nearer), -1)
    return (safe & (np.arange(safe.shape[1]) == chance.argmax(-1)[:, None])).astype(WIDE)


def _policy_iteration(model, weights, temperature, discount):
    resting = resting_states(model, discount)
    if temperature and (abs(weights[resting].sum(-1) - 1) > NOISE).any():
        raise NotImplementedError("resting gains or loses through the prior")
    safe = safe_actions(model, discount, resting)
    choosing = safe.any(-1) & ~resting
    policy = _first_policy(model, safe, model.terminal | resting)
    for _ in range(2 * len(resting) + 100):
        chain = Chain(model, policy, discount, resting)
        if chain.endless.any():
            raise NoFiniteSolution
        value, scale = chain.value(weights, temperature)
        value = np.where(safe.any(-1), value, -np.inf)
        value = np.where(model.terminal, model.terminal_value, value)
        q, q_scale = model.action_values(value, discount), model.action_scales(scale, discount)
        # Changing only for a clear gain means that a free loop never replaces a way out.
        backed_up, better = soft_max(q - NOISE * q_scale, weights, temperature)
        gains = choosing & (backed_up > value + NOISE * scale + UNDERFLOW)
        if not gains.any():
            policy = _shared_policy(q, q_scale, weights, temperature)
            chain = Chain(model, policy, discount, resting)
            scale = chain.value(weights, temperature)[1]
            q_scale = model.action_scales(scale, discount)
            return Solution(value, scale, q, q_scale, policy, resting, chain, weights)
        policy = np.where(gains[:, None], better, policy)
    raise ArithmeticError("policy iteration did not settle")
