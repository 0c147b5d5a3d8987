"""The contract of the top-k and top-p filter that comes before sampling."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from samebits.contracts._arithmetic import measuring
from samebits.contracts._rows import variants
from samebits.core.bits.elements import dtype_name
from samebits.core.bits.seeded import Seeded, powers_of_two
from samebits.harness.answers import Answer
from samebits.harness.answers.base import Objections, specified
from samebits.harness.contract import Contract
from samebits.harness.problem import Axis, Problem, Recipe
from samebits.harness.rig import Rig
from samebits.harness.scenario import Argument, Case, Function, NamedCases
from samebits.harness.subject import Subject
from samebits.harness.values import Snapshot

Tensor = torch.Tensor
_TIES = ("all stay", "the lowest ids stay", "the highest ids stay", "some stay")
_VOCABULARIES = [
    {"V": size, "rows": (1, 9 if size < 1 << 17 else 3)} for size in (32000, 50257, 128256, 151936, 262144)
]


def logit_filter(keep: Function, dtypes: Sequence[torch.dtype] = (torch.float32,), **options: Any) -> Subject:
    """`keep(logits[R, V], top_k[R], top_p[R])` gives the logits, with -inf for the tokens that are filtered out.

    Top-k comes first, and top-p is taken of what it leaves. The token that crosses p stays.
    """
    contract = Contract(
        "logit_filter",
        ["logits", "top_k", Argument("top_p", constrained=True)],
        [Recipe("mixed", _draw)],
        axes={"V": Axis(128, 262144, large=(1023, 1025, 2049, 4096, 4097, 8193, 16385))},
        variants=variants(dtypes),
        points=_VOCABULARIES,
        special_cases=_special_cases,
        most_work=(1 << 15, 1 << 22),
        timed=lambda device: {"V": 128256, "rows": 65},
    )
    return contract(keep, **options)


def _special_cases(problem: Problem) -> NamedCases:
    """Yields batches in which all rows share a setting, for which engines have paths of their own."""
    settings: dict[str, dict[str, Any]] = {"top-k-alone": {"top_p": 1.0}, "top-p-alone": {"top_k": problem.V}}
    if problem.is_usual:
        settings |= {"neither": {"top_k": problem.V, "top_p": 1.0}, "greedy": {"top_k": 1}}
    for name, fixed in settings.items():
        rows = problem.nearest_rows(max(1, min(64, (1 << 15) // problem.V)))
        yield f"rows={rows}-{name}", partial(_draw, problem, rows, problem.bits(name), **fixed)
    for cut in ("top_k", "top_p") if problem.is_usual and problem.V >= 16 else ():
        yield f"ties-at-{cut}", partial(_tied, problem, cut)


def _tied(problem: Problem, cut: str) -> Case:
    """Returns rows in which eight tokens tie for the first place, and one filter has room for four of them."""
    rows, bits = problem.nearest_rows(4), problem.bits(cut)
    tied = torch.stack([bits.permutation(problem.V)[:8].sort().values for _ in range(rows)])
    logits = torch.full((rows, problem.V), -32.0, dtype=problem.dtype).scatter(1, tied, 1)
    top_k, top_p = (4, 1.0) if cut == "top_k" else (problem.V, 3.5 / 8)
    ways = [torch.arange(8) < 8, torch.arange(8) < 4, torch.arange(8) >= 4]

    def measure(output: Tensor) -> int:
        stays = output.gather(1, tied).isfinite()
        return next((place for place, way in enumerate(ways) if (stays == way).all()), len(ways))

    case = Case((logits, torch.full([rows], top_k).int(), torch.full([rows], top_p).float()), _Filtered())
    return measuring(case, f"ties at {cut} in {dtype_name(problem.dtype)}", _TIES, measure)


def _draw(problem: Problem, rows: int, bits: Seeded, top_k: int | None = None, top_p: float | None = None) -> Case:
    size, shape = problem.V, (rows, problem.V)

    def in_some_rows(one_in: int) -> Tensor:
        return bits.integers(1, one_in, (rows, 1)) == 1

    # From nearly flat to so peaked that most probabilities underflow, with a long tail at the top.
    spread = bits.words(shape, torch.int32) * 2.0**-31
    logits = (spread + spread**9) * powers_of_two(bits.integers(-4, 3, (rows, 1)) + 4 * in_some_rows(12))
    logits = ((logits * 4).round() / 4).where(in_some_rows(4), logits)
    logits += bits.uniform((rows, 1), torch.float32, bound=256) * in_some_rows(3)
    is_masked = in_some_rows(4) & (bits.integers(0, size, shape) >= powers_of_two(bits.integers(0, 8, (rows, 1))))
    is_masked.scatter_(1, bits.integers(0, size - 1, (rows, 1)), False)
    most_k = powers_of_two(bits.integers(0, size.bit_length(), (rows, 1))).long()
    ks = (bits.integers(0, 1 << 30, (rows, 1)) % most_k + 1).clamp(max=size).masked_fill(in_some_rows(4), size)
    ps = bits.integers(1, 999, (rows, 1)) / 1000
    ps = (1 - ps / 16).where(in_some_rows(4), ps).masked_fill(in_some_rows(16), 1e-9).masked_fill(in_some_rows(4), 1)
    ks, ps = (drawn if fixed is None else torch.full_like(drawn, fixed) for drawn, fixed in ((ks, top_k), (ps, top_p)))
    logits = logits.masked_fill(is_masked, -torch.inf).to(problem.dtype)
    return Case((logits, ks[:, 0].int(), ps[:, 0].float()), _Filtered(any_zero_sign=True))


@dataclass(frozen=True)
class _Filtered(Answer):
    """The tokens that stay are the highest, unchanged, and neither too few nor too many. Ties may stay or go."""

    def objections(self, actual: Snapshot, case: Case, rig: Rig) -> Objections:
        logits, top_k, top_p = case.inputs
        outputs = [tensor.cpu() for tensor in specified(actual, case, rig).values()]
        if [(one.dtype, one.shape) for one in outputs] != [(logits.dtype, logits.shape)]:
            return [f"it should give one tensor, {dtype_name(logits.dtype)} {list(logits.shape)}"]
        stays, ranked = outputs[0] != -torch.inf, logits.sort(descending=True).values.double()
        count, (fewest, most) = stays.sum(dim=1), _allowed_counts(ranked, top_k, top_p)
        lowest_kept = logits.masked_fill(~stays, torch.inf).amin(dim=1)
        highest_gone = logits.masked_fill(stays, -torch.inf).amax(dim=1)
        complaints = {
            "it changed a logit that it kept": (stays & (outputs[0] != logits)).any(dim=1),
            "it kept a token, and dropped one with a higher logit": highest_gone > lowest_kept,
            "it kept too few tokens": count < fewest,
            "it kept too many tokens": count > most,
        }
        for complaint, rows in complaints.items():
            for row in rows.nonzero()[:1, 0].tolist():
                right = " to ".join(f"{number:,}" for number in sorted({int(fewest[row]), int(most[row])}))
                setting = f"top_k is {int(top_k[row]):,} and top_p {float(top_p[row]):.6g}"
                return [f"in row {row} {complaint}", f"{setting}, so {right} should stay, and {int(count[row]):,} did"]
        rig.findings.counts["rows cut between equal logits"] += int((highest_gone == lowest_kept).sum())
        rig.findings.counts["rows that keep ties beyond top_k"] += int((count > top_k).sum())
        return []


def _allowed_counts(ranked: Tensor, top_k: Tensor, top_p: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the fewest and the most tokens that may stay in each row of falling logits."""
    mass, unmasked = (ranked - ranked[:, :1]).exp().cumsum(dim=1), ranked.isfinite().sum(dim=1, keepdim=True)

    def with_ties(count: Tensor) -> Tensor:
        return (ranked >= ranked.gather(1, count - 1)).sum(dim=1, keepdim=True)

    def nucleus(candidates: Tensor, side: int) -> Tensor:
        error = 2.0**-16 + candidates * 2.0**-31  # of a float32 sum of probabilities
        wanted = (top_p[:, None].double() + side * error) * mass.gather(1, candidates - 1)
        return ((mass < wanted).sum(dim=1, keepdim=True) + 1).minimum(candidates)

    candidates = top_k[:, None].long().minimum(unmasked)
    return nucleus(candidates, -1)[:, 0], with_ties(nucleus(with_ties(candidates), 1))[:, 0]
