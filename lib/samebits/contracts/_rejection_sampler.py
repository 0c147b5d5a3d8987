"""The contract of a rejection sampler: what it emits must follow the target's distribution.

A toy target and drafter depend on the whole prefix. Each emitted run is continued from the target to k + 1 tokens,
so a lossless sampler gives exactly the target's joint distribution, whose cells are few enough to count.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from samebits.core.bits.seeded import Seeded
from samebits.harness.answers import Distribution, Satisfies
from samebits.harness.answers.distribution import FALSE_ALARM
from samebits.harness.contract import Contract
from samebits.harness.problem import Axis, Problem, Recipe
from samebits.harness.scenario import Argument, Case, Function, Inputs, NamedCases
from samebits.harness.subject import Subject

Verify = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Generator], torch.Tensor]

BIAS = 0.01
_CONTEXTS = 2  # rows of a batch differ from the first position on
_PROBABILITIES_PER_CALL = 1 << 24
_FULL_BATCH = 1 << 14


@dataclass(frozen=True)
class Toy:
    name: str
    depth: int
    support: int  # how many tokens have any probability
    size: int  # V
    likeness: float  # how much of q is p
    sparse: bool = False  # p and q each leave out tokens, as after top-k
    flat: bool = False  # every token has a share, and is counted with the others of its id modulo `support`
    skew: tuple[float, float] = (1, 1)  # factors on the first token's weight: in p, and in the rest of q
    bias: float = BIAS  # the smallest that its trial is sure to find


_FOR_THE_OTHER_CHECKS = Toy("plain", 3, 3, 33, 0.5)
_TOYS = (
    Toy("far", 1, 5, 5, 0.0),
    Toy("truncated", 1, 5, 8, 0.5, sparse=True),
    Toy("peaked", 1, 2, 2, 0.0, skew=(40, 1000)),
    Toy("nearly-equal", 1, 2, 2, 0.93, skew=(7, 1)),
    Toy("forbidden", 1, 2, 2, 0.0, skew=(0, 1)),
    Toy("ordinary", 2, 3, 3, 0.5),
    Toy("close", 3, 2, 4, 0.9),
    Toy("equal", 2, 3, 4, 1.0, sparse=True, bias=0.03),
    Toy("deep", 5, 2, 2, 0.8, bias=0.03),
    Toy("deep-and-overconfident", 5, 2, 2, 0.0, skew=(3, 100), bias=0.03),
    Toy("deeper", 8, 2, 3, 0.9, bias=0.1),
    Toy("wide", 2, 3, 2051, 0.3, bias=0.1),
    Toy("flat", 1, 4, 16_384, 0.0, flat=True, skew=(1, 100), bias=0.15),
    Toy("real-vocabulary", 1, 3, 129_280, 0.0, bias=0.35),
)


def rejection_sampler(verify: Verify, **options: Any) -> Subject:
    """`verify(drafts[B, k], q[B, k, V], p[B, k + 1, V], generator)` gives int64 [B, k + 1]: tokens, then -1."""

    def build(verify: Verify, problem: Problem) -> Function:
        return lambda drafts, q, p, seed: verify(drafts, q, p, torch.Generator(problem.device).manual_seed(seed))

    def fields(toy: Toy) -> dict[str, Any]:
        return {"name": toy.name, "k": toy.depth, "V": toy.size, "toy": toy}

    contract = Contract(
        "rejection_sampler",
        ["drafts", Argument("q", constrained=True), Argument("p", constrained=True), "seed"],
        [Recipe("", _draw)],
        axes={"V": Axis(33, 33, smallest=2)},
        variants=[fields(_FOR_THE_OTHER_CHECKS) | {"rows": 513}],
        points=[fields(toy) | {"rows": (1,)} for toy in _TOYS],
        build=build,
        special_cases=_statistical_cases,
    )
    return contract(verify, **options)


def _drawn(probabilities: torch.Tensor, bits: Seeded) -> torch.Tensor:
    uniforms = bits.words((len(probabilities), 1), torch.int32).double() * 2.0**-32 + 0.5
    return (probabilities.double().cumsum(dim=1) <= uniforms).sum(dim=1)


def _tables(problem: Problem) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Returns p and q [prefixes, support] for each position, in multiples of 2^-16 so that float32 sums them to 1."""
    toy, bits = problem.toy, problem.bits()

    def exact(weights: torch.Tensor) -> torch.Tensor:
        counts = (weights / weights.sum(dim=1, keepdim=True) * 65536).floor()
        return (
            counts.scatter_add(1, counts.argmax(dim=1, keepdim=True), 65536 - counts.sum(dim=1, keepdim=True)) / 65536
        )

    def truncated(weights: torch.Tensor) -> torch.Tensor:
        return weights.scatter(1, weights.argmin(dim=1, keepdim=True), 0) if toy.sparse else weights

    tables = []
    for position in range(toy.depth + 1):
        shape = (_CONTEXTS * toy.support**position, toy.support)
        spread = 0 if toy.skew != (1, 1) else 28  # a skewed toy keeps to its ratio
        weights = [bits.integers(36 - spread, 38 + spread, shape).float() ** 2 for _ in toy.skew]
        for of_side, skew in zip(weights, toy.skew, strict=True):
            of_side[:, 0] *= skew
        p, other = (exact(truncated(of_side)) for of_side in weights)
        tables.append((p, exact(truncated(toy.likeness * p + (1 - toy.likeness) * other))))
    return tables


def _tokens(problem: Problem) -> torch.Tensor:
    """Returns the support, spread from the first token to the last."""
    return torch.linspace(0, problem.V - 1, problem.toy.support).round().long()


def _round(problem: Problem, rows: int, bits: Seeded) -> tuple[Inputs, torch.Tensor]:
    """Returns the inputs of one call, and each row's context."""
    toy, support = problem.toy, problem.derived(_tokens)
    context = prefix = bits.integers(0, _CONTEXTS - 1, (rows,))
    p, q, drafts = (list[torch.Tensor]() for _ in range(3))
    for target, drafter in problem.derived(_tables):
        p.append(target[prefix])
        if len(drafts) < toy.depth:
            q.append(drafter[prefix])
            drafts.append(_drawn(q[-1], bits))
            prefix = prefix * toy.support + drafts[-1]
    drafted = torch.stack(drafts, dim=1)
    copies = 1 << (problem.V // toy.support).bit_length() - 1  # a power of two, so that the shares are exact
    tokens = drafted + toy.support * bits.integers(0, copies - 1, drafted.shape) if toy.flat else support[drafted]

    def widened(parts: list[torch.Tensor]) -> torch.Tensor:
        narrow = torch.stack(parts, dim=1)
        if toy.flat:
            return F.pad((narrow / copies).repeat(1, 1, copies), (0, problem.V - copies * toy.support))
        return torch.zeros(*narrow.shape[:2], problem.V).index_copy_(2, support, narrow)

    return (tokens, widened(q), widened(p), int(bits.integers(0, (1 << 31) - 1, ()))), context


def _draw(problem: Problem, rows: int, bits: Seeded) -> Case:
    inputs, _ = _round(problem, rows, bits)
    return Case(inputs, Satisfies(partial(_malformed, inputs)))


def _statistical_cases(problem: Problem) -> NamedCases:
    toy = problem.toy
    if toy is _FOR_THE_OTHER_CHECKS:
        return
    most = max(1, min(_FULL_BATCH, _PROBABILITIES_PER_CALL // (problem.V * (2 * toy.depth + 1))))
    # Kernels often take another path for the small batches of decoding.
    small = [(1, 0.2), (7, 0.1), (65, 0.05)] * (toy.name == "far")
    for rows, bias in {problem.nearest_rows(rows): bias for rows, bias in (*small, (most, toy.bias))}.items():
        yield f"rows={rows}-many-rounds", partial(_many_rounds, problem, rows, bias)
    if toy.name == "forbidden" and (rows := problem.nearest_rows(2 * _FULL_BATCH)) >= 2:
        yield "independent-rows", partial(_twins, problem, rows)


def _many_rounds(problem: Problem, rows: int, bias: float) -> Case:
    toy, target = problem.toy, torch.full((_CONTEXTS,), 1 / _CONTEXTS, dtype=torch.float64)
    for p, _ in problem.derived(_tables):
        target = (target[:, None] * p).flatten()

    def sample(call: int) -> tuple[Inputs, Callable[..., torch.Tensor | str]]:
        inputs, context = _round(problem, rows, bits := problem.bits(rows, call))
        return inputs, lambda *outputs: _malformed(inputs, *outputs) or _continued(problem, outputs[0], context, bits)

    def explain(excess: torch.Tensor) -> str:
        by_prefix = [
            excess.view(_CONTEXTS * toy.support ** (length + 1), -1).sum(dim=1) for length in range(toy.depth + 1)
        ]
        return (
            f"through each position, from the first: {', '.join(f'{part.abs().sum() / 2:.4f}' for part in by_prefix)}"
        )

    return Case(sample(-1)[0], Distribution(target, sample, bias=bias, explain=explain))


def _continued(problem: Problem, emitted: torch.Tensor, prefix: torch.Tensor, bits: Seeded) -> torch.Tensor:
    """Returns each row's outcome, once the target has filled in the positions that the sampler left."""
    toy = problem.toy
    places = emitted % toy.support if toy.flat else torch.searchsorted(problem.derived(_tokens), emitted.contiguous())
    for position, (p, _) in enumerate(problem.derived(_tables)):
        chosen = torch.where(emitted[:, position] < 0, _drawn(p[prefix], bits), places[:, position])
        prefix = prefix * toy.support + chosen
    return prefix


def _twins(problem: Problem, rows: int) -> Case:
    """Among copies of one row, those a power of two apart must agree no more often than any others."""
    (drafts, q, p, seed), _ = _round(problem, 1, problem.bits("twins"))
    p = torch.zeros_like(p).index_fill(2, problem.derived(_tokens), 1 / 2)
    q = torch.zeros_like(q).scatter(2, drafts[..., None], 1)  # so that accepting is a coin toss
    inputs, pairs = (
        (*(part.repeat_interleave(rows, dim=0) for part in (drafts, q, p)), seed),
        1 << rows.bit_length() - 2,
    )

    def agreement(emitted: torch.Tensor, lag: int) -> float:
        first, second = emitted[: 2 * pairs].reshape(-1, 2, lag, emitted.shape[1]).unbind(dim=1)
        return float((first == second).all(dim=2).double().mean())

    def shares_randomness(emitted: torch.Tensor) -> str | None:
        by_chance = agreement(emitted[problem.bits("shuffle").permutation(len(emitted))], 1)
        for lag in (1 << power for power in range(pairs.bit_length())):
            if (found := agreement(emitted, lag)) > by_chance + 2 * math.sqrt(math.log(2 / FALSE_ALARM) / (2 * pairs)):
                return f"rows {lag:,} apart share their randomness: {found:.0%} agree, and by chance {by_chance:.0%} do"
        return None

    return Case(inputs, Satisfies(lambda *outputs: _malformed(inputs, *outputs) or shares_randomness(outputs[0])))


def _malformed(inputs: Inputs, emitted: torch.Tensor, *others: torch.Tensor) -> str | None:
    """Returns what is wrong with the emitted tokens, as far as that needs no statistics."""
    drafts, _, p, _ = inputs
    if others or emitted.dtype is not torch.int64 or emitted.shape != p.shape[:2]:
        return f"it must give one int64 tensor {list(p.shape[:2])}, not {emitted.dtype} {list(emitted.shape)}"
    live = emitted >= 0
    chance = p.gather(2, emitted.clamp(0, p.shape[2] - 1)[..., None])[..., 0]
    for complaint, wrong in {
        "holds a value that is neither a token nor -1": (emitted < -1) | (emitted >= p.shape[2]),
        "emits no token": ~live[:, :1],
        "goes on after -1": live[:, 1:] & ~live[:, :-1],
        "goes on after a token that was not the draft": live[:, 1:] & (emitted[:, :-1] != drafts),
        "emits a token that the target gives no chance": live & (chance == 0),
    }.items():
        if wrong.any():
            row = int(wrong.nonzero()[0, 0])
            return f"row {row} {complaint}: the drafts were {drafts[row].tolist()}, and it gave {emitted[row].tolist()}"
    return None
