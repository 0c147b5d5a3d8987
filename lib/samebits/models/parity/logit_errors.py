"""Measures an engine's logits, and its routers' choices, in the reference's own rounding errors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from samebits.core.bits.error_figures import NOT_FINITE, ErrorFigures, rms
from samebits.models.parity.rounding import LIMITS
from samebits.models.parity.whole_requests import Attempt, Expected, RequestReference

_FEWEST_DRAWS, _MOST_DRAWS = 4, 32
_TOKENS_FOR_A_MEAN = 16  # with fewer, as after a preemption, each token is judged by itself alone


@dataclass(frozen=True)
class Measured:
    """One attempt's error. `figure` is on the scale of the limit for a whole request."""

    request: int
    figure: float
    description: str
    near_ties: int
    was_followed: bool  # whether the reference took the engine's experts
    reference_is_finite: bool


def measure(
    attempts: Sequence[Attempt], requests: Sequence[Sequence[int]], reference: RequestReference, block_size: int
) -> list[Measured]:
    routes = _routes_with_prefixes(attempts, requests, block_size)
    draws = [
        partial(reference.expected, requests[attempt.request][: None if taken is None else len(taken)], taken)
        for attempt, taken in zip(attempts, routes, strict=True)
    ]
    expected = [draw(0) for draw in draws]
    # One request may be lucky, so no unit is less than the error of all of them.
    by_token = torch.cat([rms(_centred(one.rounded.logits) - _centred(one.precise.logits), 1) for one in expected])
    usual = rms(by_token[by_token.isfinite()])
    return [_in_the_fairest_unit(attempt, draw, usual) for attempt, draw in zip(attempts, draws, strict=True)]


def _in_the_fairest_unit(attempt: Attempt, draw: Callable[[int], Expected], usual: torch.Tensor) -> Measured:
    """Measures an attempt, and before accusing it, measures it against further draws of the reference's rounding.

    At a few tokens, such as the second of a text cut at random, a real model's error varies tenfold between draws.
    """
    best, errors = _measured(attempt, draw(0), usual), []
    for number in range(1, _MOST_DRAWS):
        if best.figure <= LIMITS[draw(0).rounded.logits.itemsize]:
            break
        expected = draw(number)
        best = min(best, _measured(attempt, expected, usual), key=lambda one: one.figure)
        errors.append(rms(_centred(expected.rounded.logits) - _centred(expected.precise.logits), 1))
        if number == _FEWEST_DRAWS and (torch.stack(errors).amax(0) < 2 * torch.stack(errors).amin(0)).all():
            break  # the unit is steady
    return best


def _routes_with_prefixes(
    attempts: Sequence[Attempt], requests: Sequence[Sequence[int]], block_size: int
) -> list[torch.Tensor | None]:
    """Returns each attempt's experts from position 0. Those of a cached block are its last writer's."""
    written: dict[Sequence[int], torch.Tensor] = {}
    whole: list[torch.Tensor | None] = []
    for attempt in attempts:
        if attempt.routes is None:
            whole.append(None)
            continue
        tokens, first = tuple(requests[attempt.request]), int(attempt.positions.min())
        routes = attempt.routes.new_zeros(int(attempt.positions.max()) + 1, *attempt.routes.shape[1:])
        for start in range(0, first, block_size):
            if (block := written.get(tokens[: start + block_size])) is not None:
                routes[start : start + block_size] = block[: len(routes) - start]
        routes[attempt.positions] = attempt.routes
        for end in range((first // block_size + 1) * block_size, len(routes) + 1, block_size):
            written[tokens[:end]] = routes[end - block_size : end]
        whole.append(routes)
    return whole


def _centred(logits: torch.Tensor) -> torch.Tensor:
    """Returns each token's logits less their mean, which no sampler sees."""
    return logits.double() - logits.double().mean(1, keepdim=True)


def _measured(attempt: Attempt, expected: Expected, usual: torch.Tensor) -> Measured:
    positions = attempt.positions
    rounded, precise = expected.rounded.logits[positions], expected.precise.logits[positions]
    theirs = _centred(rounded) - _centred(precise)
    least = rms(theirs).maximum(usual).clamp(min=torch.finfo(rounded.dtype).tiny)
    errors = _centred(attempt.logits) - _centred(precise)
    figures = ErrorFigures.of(errors, lambda dim: rms(theirs, dim).maximum(least))
    figure = figures.row / 2
    if len(positions) >= _TOKENS_FOR_A_MEAN:
        figure = max(figure, figures.whole, figures.column / 2)
    description = (
        f"its logits are off by {figures.whole:.3g} rounding errors, at position {int(positions[figures.worst_row])} "
        f"by {figures.row:.3g}, and for one entry of the vocabulary by {figures.column:.3g}"
        if attempt.logits.isfinite().all()
        else f"its logits are not finite at position {int(positions[~attempt.logits.isfinite().all(1)][0])}"
    )
    near_ties = 0
    for low, high in zip(expected.rounded.choices, expected.precise.choices, strict=False):
        noise = (low.scores.double() - high.scores).nan_to_num(0, 0, 0).abs().amax(1)
        shortfalls = (high.shortfall / noise.maximum(rms(noise)))[positions].nan_to_num(0, NOT_FINITE)
        near_ties += int(shortfalls.count_nonzero())
        if (worst := float(shortfalls.max())) / 2 > figure:
            figure = worst / 2
            description = (
                f"at position {int(positions[shortfalls.argmax()])}, the router of layer {high.layer} took an expert "
                f"that is {worst:.3g} rounding errors short of a tie"
            )
    return Measured(
        attempt.request, figure, description, near_ties, bool(expected.precise.choices), bool(theirs.isfinite().all())
    )
