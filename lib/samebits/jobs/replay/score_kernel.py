"""The figures of each anchor in one Triton kernel, with the signature and the bytes of scores.reference_score."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from samebits.inference.draft.kernels import rounded
from samebits.inference.draft.reference import TOTAL
from samebits.jobs.replay.figures import FINE, METRICS, ONE, WIDENING, Selection, TargetRows

_FINE, _WIDENING, _METRICS = tl.constexpr(FINE), tl.constexpr(WIDENING), tl.constexpr(len(METRICS))
_FINE_PER_COUNT, _FINE_PER_ONE = tl.constexpr(FINE // TOTAL), tl.constexpr(FINE // ONE)
_PER_COUNT, _ONE = tl.constexpr(1 / TOTAL), tl.constexpr(float(ONE))


@triton.jit
def _store_bounds(figures: tl.tensor, low: tl.tensor, high: tl.tensor) -> None:
    tl.store(figures, tl.minimum(tl.maximum(low - _WIDENING, 0), _FINE) // _FINE_PER_ONE)
    tl.store(figures + 1, tl.minimum(tl.maximum(high + _WIDENING, 0), _FINE) // _FINE_PER_ONE)


@triton.jit(do_not_specialize=["depth", "kept", "stored"])
def _score(
    ids: tl.tensor, counts: tl.tensor, argmaxes: tl.tensor, rows: tl.tensor,
    tokens: tl.tensor, probabilities: tl.tensor, top_ids: tl.tensor, top_masses: tl.tensor, residuals: tl.tensor,
    figures: tl.tensor, depth: tl.tensor, kept: tl.tensor, stored: tl.tensor, KEPT: tl.constexpr, STORED: tl.constexpr,
) -> None:  # fmt: skip
    slot, rank = tl.arange(0, KEPT), tl.arange(0, STORED)
    sampled, greedy = tl.full((), 1, tl.float64), tl.full((), 1, tl.float64)
    draft = tl.program_id(0).to(tl.int64) * depth
    end = draft + depth
    while draft < end:
        row, argmax = tl.load(rows + draft), tl.load(argmaxes + draft)
        of_q = tl.load(ids + draft * kept + slot, slot < kept, other=-1).to(tl.int32)
        count = tl.load(counts + draft * kept + slot, slot < kept, other=0).to(tl.int32)
        of_p = tl.load(top_ids + row * stored + rank, rank < stored, other=-2).to(tl.int32)
        mass = tl.load(top_masses + row * stored + rank, rank < stored, other=0)
        token, residual, out = tl.load(tokens + row), tl.load(residuals + row), figures + draft * _METRICS

        q_of_token = tl.sum(tl.where(of_q == token, count, 0)).to(tl.float64) * _PER_COUNT
        sampled *= tl.minimum(q_of_token / tl.load(probabilities + row), 1.0)
        greedy = tl.where(argmax == token, greedy, 0.0)
        tl.store(out, rounded(sampled * _ONE).to(tl.int64))
        tl.store(out + 1, (greedy * _ONE).to(tl.int64))

        q_inside = (
            tl.sum(tl.where(of_p[:, None] == of_q[None, :], count[None, :], 0), axis=1).to(tl.int64) * _FINE_PER_COUNT
        )
        overlap = tl.sum(tl.minimum(q_inside, mass))
        of_argmax = tl.sum(tl.where(of_p == argmax, mass, 0))
        unknown = tl.where(tl.max((of_p == argmax).to(tl.int32)) > 0, 0, residual)
        _store_bounds(out + 2, overlap, overlap + tl.minimum(residual, _FINE - tl.sum(q_inside)))
        _store_bounds(out + 4, of_argmax, of_argmax + unknown)
        _store_bounds(out + 6, of_argmax, of_argmax + tl.minimum(unknown, tl.min(tl.where(rank < stored, mass, _FINE))))
        draft += 1


def score(selection: Selection, target: TargetRows, rows: torch.Tensor) -> torch.Tensor:
    tensors = (tensor.contiguous() for tensor in (*vars(selection).values(), rows, *vars(target).values()))
    figures, sizes = rows.new_empty((*rows.shape, len(METRICS))), (selection.ids.shape[2], target.top_ids.shape[1])
    blocks = [max(32, 1 << (size - 1).bit_length()) for size in sizes]
    with torch.cuda.device_of(rows):
        _score[(len(rows),)](*tensors, figures, rows.shape[1], *sizes, *blocks, num_warps=2, enable_fp_fusion=False)
    return figures
