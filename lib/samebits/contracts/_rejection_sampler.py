"""The contract of a rejection sampler: what it emits must follow the target's distribution.

A toy target and drafter depend on the whole prefix. Each emitted run is continued from the target to k + 1 tokens,
so a lossless sampler gives exactly the target's joint distribution, whose cells are few enough to count.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import torch

from samebits.contracts._subjects import Claims, KnownFailures, subject_of
from samebits.core.bits.seeded import Seeded
from samebits.harness.scenario import Case, Contract, Function, Inputs, Purpose, Scenario
from samebits.harness.subject import Subject
from samebits.harness.values import Fault, Snapshot

Verify = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Generator], torch.Tensor]

BIAS, MISS, FALSE_ALARM = 0.01, 1e-3, 1e-8  # the last is for one trial, and a run has fewer than 100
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
    skew: tuple[float, float] = (
        1,
        1,
    )  # the first token's weight is multiplied by this, in p and in what differs from it
    bias: float = BIAS  # the smallest that its trial is sure to find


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


def rejection_sampler(verify: Verify, *, claims: Claims = (), known_failures: KnownFailures = None) -> Subject:
    """`verify(drafts[B, k], q[B, k, V], p[B, k + 1, V], generator)` gives int64 [B, k + 1]: tokens, then -1."""

    def domain(purpose: Purpose, seed: int, device: torch.device) -> Iterator[Scenario]:
        for toy in _TOYS if purpose is Purpose.ANSWERS else [Toy("ordinary", 3, 3, 33, 0.5)]:
            yield _Sampler(verify, seed, toy)

    return subject_of(Contract("rejection_sampler", verify, domain), claims, known_failures)


def alarm_level(cells: int, samples: int) -> float:
    """A lossless sampler's total variation averages at most sqrt(cells / n) / 2; McDiarmid bounds its tail."""
    return (math.sqrt(cells) / 2 + math.sqrt(math.log(1 / FALSE_ALARM) / 2)) / math.sqrt(samples)


def samples_needed(cells: int, bias: float) -> int:
    """By Hoeffding's bound, the cells that a biased sampler overfills show nearly all of the bias."""
    return math.ceil(((alarm_level(cells, 1) + math.sqrt(math.log(1 / MISS) / 2)) / bias) ** 2)


def _drawn(probabilities: torch.Tensor, bits: Seeded) -> torch.Tensor:
    uniforms = bits.words((len(probabilities), 1), torch.int32).double() * 2.0**-32 + 0.5
    return (probabilities.double().cumsum(dim=1) <= uniforms).sum(dim=1)


@dataclass
class _Sampler(Scenario):
    verify: Verify
    seed: int
    toy: Toy

    max_rows = 513
    takes_any_floats = False  # they must stay distributions

    def __post_init__(self) -> None:
        self.name = f"{self.toy.name}-k{self.toy.depth}-V{self.toy.size}"

    @cached_property
    def _tokens(self) -> torch.Tensor:
        """The support, spread from the first token to the last."""
        return torch.linspace(0, self.toy.size - 1, self.toy.support).round().long()

    @cached_property
    def _tables(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """For each position, p and q [prefixes, support]. In multiples of 2^-16, so float32 sums them to exactly 1."""
        toy, bits = self.toy, Seeded(self.seed, self.name)

        def exact(weights: torch.Tensor) -> torch.Tensor:
            counts = (weights / weights.sum(dim=1, keepdim=True) * 65536).floor()
            return (
                counts.scatter_add(1, counts.argmax(dim=1, keepdim=True), 65536 - counts.sum(dim=1, keepdim=True))
                / 65536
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

    def build(self, device: torch.device, place: Callable[[torch.Tensor], torch.Tensor]) -> Function:
        verify = self.verify
        return lambda drafts, q, p, seed: verify(drafts, q, p, torch.Generator(device).manual_seed(seed))

    def _round(self, rows: int, label: object) -> tuple[Inputs, torch.Tensor]:
        """The inputs, and each row's context."""
        toy, bits = self.toy, Seeded(self.seed, self.name, rows, label)
        context = prefix = bits.integers(0, _CONTEXTS - 1, (rows,))
        p, q, drafts = (list[torch.Tensor]() for _ in range(3))
        for target, drafter in self._tables:
            p.append(target[prefix])
            if len(drafts) < toy.depth:
                q.append(drafter[prefix])
                drafts.append(_drawn(q[-1], bits))
                prefix = prefix * toy.support + drafts[-1]
        drafted, copies = torch.stack(drafts, dim=1), toy.size // toy.support
        tokens = (
            drafted + toy.support * bits.integers(0, copies - 1, drafted.shape) if toy.flat else self._tokens[drafted]
        )

        def widened(parts: list[torch.Tensor]) -> torch.Tensor:
            narrow = torch.stack(parts, dim=1)
            if toy.flat:
                return (narrow / copies).repeat(1, 1, copies)
            return torch.zeros(*narrow.shape[:2], toy.size).index_copy_(2, self._tokens, narrow)

        return (tokens, widened(q), widened(p), int(bits.integers(0, (1 << 31) - 1, ()))), context

    def draw(self, rows: int, label: str = "") -> Case:
        return Case(self._round(rows, label)[0])

    def cases(self) -> Iterator[tuple[str, Callable[[], Case]]]:
        return iter(())

    def trials(self, run: Callable[[Inputs], Snapshot]) -> Iterator[tuple[str, Callable[[], None]]]:
        toy = self.toy
        most = max(1, min(_FULL_BATCH, _PROBABILITIES_PER_CALL // (toy.size * (2 * toy.depth + 1))))
        if toy.name == "far":  # kernels often take another path for the small batches of decoding
            yield from (
                (f"rows={rows}", partial(self._trial, run, rows, bias))
                for rows, bias in ((1, 0.2), (7, 0.1), (65, 0.05))
            )
        yield f"rows={most}", partial(self._trial, run, most, toy.bias)
        if toy.name == "forbidden":
            yield "independent-rows", partial(self._twins, run)

    def _twins(self, run: Callable[[Inputs], Snapshot]) -> None:
        """Among copies of one row, those a power of two apart must agree no more often than any others."""
        (drafts, q, p, seed), _ = self._round(1, "twins")
        p = torch.full_like(p, 1 / 2)
        q = torch.zeros_like(q).scatter(2, drafts[..., None], 1)  # so that accepting is a coin toss
        inputs = (*(part.repeat_interleave(2 * _FULL_BATCH, dim=0) for part in (drafts, q, p)), seed)
        emitted, pairs = _well_formed(run(inputs), inputs), _FULL_BATCH

        def agreement(rows: torch.Tensor, lag: int) -> float:
            first, second = rows.view(-1, 2, lag, rows.shape[1]).unbind(dim=1)
            return float((first == second).all(dim=2).double().mean())

        by_chance = agreement(emitted[Seeded(self.seed, "twins").permutation(len(emitted))], 1)
        for lag in (1 << power for power in range(pairs.bit_length())):
            if (found := agreement(emitted, lag)) > by_chance + 2 * math.sqrt(math.log(2 / FALSE_ALARM) / (2 * pairs)):
                raise Fault(
                    f"rows {lag:,} apart share their randomness: {found:.0%} agree, and by chance {by_chance:.0%} do"
                )

    def _trial(self, run: Callable[[Inputs], Snapshot], rows: int, bias: float) -> None:
        target = torch.full((_CONTEXTS,), 1 / _CONTEXTS, dtype=torch.float64)
        for p, _ in self._tables:
            target = (target[:, None] * p).flatten()
        calls, seen = -(-samples_needed(len(target), bias) // rows), torch.zeros_like(target)
        for call in range(calls):
            inputs, context = self._round(rows, call)
            emitted = _well_formed(run(inputs), inputs)
            seen += self._continued(emitted, context, Seeded(self.seed, self.name, rows, call, "rest")).bincount(
                minlength=len(target)
            )
        excess = (seen / seen.sum() - target).view(_CONTEXTS, *[self.toy.support] * (self.toy.depth + 1))
        if (distance := float(excess.abs().sum() / 2)) > (level := alarm_level(len(target), calls * rows)):
            prefixes = [float(excess.flatten(at + 2).sum(-1).abs().sum() / 2) for at in range(self.toy.depth)] + [
                distance
            ]
            raise Fault(
                f"what it emits does not follow the target: over {calls * rows:,} rounds the total variation is "
                f"{distance:.4f}, and chance allows {level:.4f}\n"
                f"through each position, from the first: {', '.join(f'{value:.4f}' for value in prefixes)}"
            )

    def _continued(self, emitted: torch.Tensor, prefix: torch.Tensor, bits: Seeded) -> torch.Tensor:
        """Each row's cell, once the target has filled in the positions that the sampler left."""
        places = emitted % self.toy.support if self.toy.flat else torch.searchsorted(self._tokens, emitted)
        for position, (p, _) in enumerate(self._tables):
            chosen = torch.where(emitted[:, position] < 0, _drawn(p[prefix], bits), places[:, position])
            prefix = prefix * self.toy.support + chosen
        return prefix

    def name_of_input(self, number: int) -> str:
        return ("drafts", "q", "p")[number]


def _well_formed(output: Snapshot, inputs: Inputs) -> torch.Tensor:
    """What needs no statistics."""
    drafts, _, p, _ = inputs
    emitted = next(iter(output.values())).cpu().contiguous()
    if len(output) > 1 or emitted.dtype is not torch.int64 or emitted.shape != p.shape[:2]:
        raise Fault(f"it must give one int64 tensor {list(p.shape[:2])}, not {emitted.dtype} {list(emitted.shape)}")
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
            raise Fault(
                f"row {row} {complaint}: the drafts were {drafts[row].tolist()}, and it gave {emitted[row].tolist()}"
            )
    return emitted
