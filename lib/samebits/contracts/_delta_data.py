"""Inputs for the gated delta rule, each kind with its answer."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
import torch.nn.functional as F

from samebits.contracts._delta_formula import delta_formula, explain, precise_answer
from samebits.contracts._pools import PADDING
from samebits.core.bits.seeded import Seeded, powers_of_two
from samebits.harness.answers import Between, Exact, Formula, Unchecked
from samebits.harness.problem import Problem
from samebits.harness.scenario import Case, Inputs

_KEYS_IN_USE = 24  # so few that tokens often meet the keys of earlier ones


@dataclass(frozen=True)
class Requests:
    """A batch that has its lengths and slots, and no values yet."""

    problem: Problem
    bits: Seeded
    lengths: torch.Tensor
    slots: torch.Tensor
    pool: int  # the number of stored states

    def per_token(self, *sizes: int) -> tuple[int, ...]:
        return int(self.lengths.sum()), self.problem.H, *sizes

    def chance(self, one_in: int, shape: tuple[int, ...]) -> torch.Tensor:
        return self.bits.integers(1, one_in, shape) == 1

    def fractions(self, *shape: int) -> torch.Tensor:
        return self.bits.uniform(shape, torch.float64).abs()

    @property
    def states_shape(self) -> tuple[int, ...]:
        return self.pool, self.problem.H, self.problem.Dk, self.problem.Dv

    @cached_property
    def magnitudes(self) -> torch.Tensor:
        """Returns `[H, 1]`: the power of two by which each head's values and states are multiplied."""
        exponents = (-6, 6) if self.problem.dtype is torch.float16 else (-24, 24)
        return powers_of_two(self.bits.integers(*exponents, (self.problem.H, 1))).float()

    def inputs(self, *values: torch.Tensor) -> Inputs:
        """Returns the arguments from q, k, v, log_decay, beta and the states. NaN lies in some of what is unused."""
        q, k, v, log_decay, beta, states = values
        tokens = [tensor.to(self.problem.dtype) for tensor in (q, k, v * self.magnitudes, log_decay, beta)]
        tokens[3], states = log_decay.float(), states.float() * self.magnitudes[:, None]
        is_poisoned = (self.slots == PADDING) & self.chance(2, self.slots.shape)
        for tensor in tokens:
            tensor[is_poisoned.repeat_interleave(self.lengths)] = torch.nan
        is_used = torch.isin(torch.arange(self.pool), self.slots)
        states[is_used & self.chance(8, is_used.shape)] = 0  # a new request
        states[~is_used & self.chance(3, is_used.shape)] = torch.nan
        return *tokens, states, self.slots.int(), F.pad(self.lengths.cumsum(0), (1, 0)).int()


Kind = Callable[[Requests], Case]


def table(batch: Requests) -> Case:
    """With one-hot keys, beta 0 or 1 and no decay, the state is a table of small integers that tokens overwrite."""
    bits, problem, shape = batch.bits, batch.problem, batch.per_token()
    in_use = bits.permutation(problem.Dk)[: min(_KEYS_IN_USE, -(-3 * problem.Dk // 4))]
    keys, others = (in_use[bits.integers(0, len(in_use) - 1, shape)] for _ in range(2))

    def one_hot(rows: torch.Tensor) -> torch.Tensor:
        return F.one_hot(rows, problem.Dk) * bits.signs((*shape, 1))

    # A query reads any row, and also that of its own token or of one just before.
    recent = keys[(torch.arange(len(keys)) - bits.integers(0, 2, shape[:1])).clamp(min=0)]
    q, v = 2 * one_hot(others) + one_hot(recent), bits.integers(-15, 15, batch.per_token(problem.Dv))
    # The rows that no token touches must keep all of float32's bits.
    states = bits.words(batch.states_shape, torch.int32).float().mul_(2.0**-28)
    states[:, :, in_use] = bits.integers(-15, 15, (batch.pool, problem.H, len(in_use), problem.Dv)).float()
    inputs = batch.inputs(q, one_hot(keys), v, torch.zeros(shape), ~batch.chance(4, shape), states)
    outputs, after = precise_answer(inputs)
    answer = Exact(outputs.to(problem.dtype), written={"states": after.float()}, explain=partial(explain, inputs))
    return Case(inputs, replace(answer, any_zero_sign=True, any_nan_payload=True))


def fading(batch: Requests) -> Case:
    """With beta 0 the state only decays, so its error can be bounded by counting float32's roundings."""
    bits, problem, shape = batch.bits, batch.problem, batch.per_token()
    longest = int(batch.lengths.max())
    rates = powers_of_two(bits.integers(-8, 2, (problem.H,))) / longest
    log_decay = -rates * (1 + batch.fractions(*shape) * batch.chance(2, (problem.H,))) / 2
    q, k = (F.one_hot(bits.integers(0, problem.Dk - 1, shape), problem.Dk) for _ in range(2))
    v, states = bits.uniform(batch.per_token(problem.Dv), problem.dtype), bits.words(batch.states_shape, torch.int32)
    states = states.float().mul_(2.0**-31)
    inputs = batch.inputs(q, k, v, log_decay, torch.zeros(shape), states + states.sign())
    outputs, after = precise_answer(inputs)
    # Four roundings for each token's exponential and product, and four of the output's type for reading the state.
    in_a_state = (longest + 32) * 2.0**-22 * (after != inputs[5])
    in_an_output = (longest + 32) * 2.0**-22 + 2 * torch.finfo(problem.dtype).eps
    low, high = (
        Exact((outputs * (1 + side * in_an_output)).to(problem.dtype), written={"states": state.float()})
        for side in (-1, 1)
        for state in [after * (1 + side * in_a_state)]
    )
    answer = Between(low.returned, written=low.written, other=high, explain=partial(explain, inputs))
    return Case(inputs, replace(answer, any_zero_sign=True, any_nan_payload=True))


def random(batch: Requests) -> Case:
    """Dense keys that overlap, any beta, and heads that forget slowly, quickly, or at some tokens all at once."""
    bits, problem, shape = batch.bits, batch.problem, batch.per_token()
    q, k, v = (bits.uniform(batch.per_token(size), torch.float64) for size in (problem.Dk, problem.Dk, problem.Dv))
    k = k + bits.uniform((problem.H, problem.Dk), torch.float64) * batch.fractions(problem.H, 1)
    k = F.normalize(k, dim=2) * (1 - 0.875 * batch.fractions(*shape, 1) * batch.chance(4, (*shape, 1)))
    rates = powers_of_two(bits.integers(-9, 3, (len(batch.slots), problem.H))).repeat_interleave(batch.lengths, dim=0)
    log_decay = -batch.fractions(*shape) * rates.masked_fill(batch.chance(48, shape), 128)
    beta = (1.25 * batch.fractions(*shape) - 0.125).clamp(0, 1)
    # A token that wipes the state also writes to it. Otherwise all that is left would be at the mercy of underflow.
    beta = beta.maximum((log_decay < -1) / 8)
    inputs = batch.inputs(q, k, v, log_decay, beta, bits.uniform(batch.states_shape, torch.float32))
    return Case(inputs, Formula(delta_formula, explain=partial(explain, inputs), any_nan_payload=True))


def in_any_order(batch: Requests) -> Case:
    return Case(random(batch).inputs, Unchecked(any_zero_sign=True, any_nan_payload=True))
