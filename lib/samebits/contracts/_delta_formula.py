"""The gated delta rule in plain torch, and the words for where a kernel departs from it."""

from __future__ import annotations

import torch
import torch.nn.functional as F

from samebits.contracts._pools import PADDING
from samebits.core.bits.difference import Difference
from samebits.core.bits.trees import map_tensors
from samebits.harness.answers.rounding_noise import widened
from samebits.harness.scenario import Inputs

Tensor = torch.Tensor
_CHUNK = 64
_MOST_SLOTS_TRIED = 64


def delta_formula(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, states: Tensor, slots: Tensor, starts: Tensor
) -> Tensor:
    """Returns the outputs, which are zero for padding, and updates the states in place.

    It goes chunk by chunk, as the kernels that round most do, so that rounding errors are measured where theirs are.
    """
    # One more token, which changes nothing, fills up the short chunks.
    tokens = [torch.cat([one, one.new_zeros(1, *one.shape[1:])]) for one in (q, k, v, log_decay, beta)]
    outputs, lengths = torch.zeros_like(tokens[2]), starts.diff() * (slots != PADDING)
    for done in range(0, int(lengths.max()), _CHUNK):
        left = lengths - done
        for group in ((left > 0) & (left <= 8), left > 8):  # apart, so that decodes are not filled up to a chunk
            if group.any():
                steps = torch.arange(min(_CHUNK, int(left[group].max())), device=q.device)
                places = (starts[:-1][group, None] + done + steps).where(steps < left[group, None], len(q))
                chunk, own = [one[places].transpose(1, 2) for one in tokens], slots[group].long()
                output, states[own] = _one_chunk(states[own], *chunk)
                outputs[places] = output.transpose(1, 2)
    return outputs[:-1]


def _one_chunk(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """Takes `[requests, H, tokens, ...]`, and returns the outputs and the state after them."""
    so_far, beta = log_decay.cumsum(dim=2)[..., None], beta[..., None]
    between = (so_far - so_far.mT).clamp(max=0).exp().tril()
    identity = torch.eye(q.shape[2], dtype=q.dtype, device=q.device)
    overlaps = beta * (k @ k.mT) * between
    mixing = torch.linalg.solve_triangular(overlaps, identity, upper=False, unitriangular=True) * beta.mT
    updates = mixing @ v - mixing @ (k * so_far.exp()) @ state
    outputs = so_far.exp() * (q @ state) + (q @ k.mT * between) @ updates
    return outputs, so_far[:, :, -1:].exp() * state + k.mT @ (between[:, :, -1, :, None] * updates)


def precise_answer(inputs: Inputs) -> tuple[Tensor, Tensor]:
    """Returns the outputs and the final states in float64, and leaves the inputs alone."""
    wide = map_tensors(widened, inputs)
    return delta_formula(*wide), wide[5]


def explain(inputs: Inputs, difference: Difference, actual: Tensor) -> str:
    """Says in which request, token and head the first wrong element lies, and what went wrong if that can be told."""
    states, slots, starts = inputs[5:]
    first, head, *_ = difference.samples[0].index
    if actual.dim() == 4:
        if first not in slots:
            return f"slot {first} is no request's, and its state must not change"
        request = slots.tolist().index(first)
        verdict = "was not updated" if actual[first, head].cpu().equal(states[first, head]) else "is wrong"
        length = int(starts.diff()[request])
        return f"the state of request {request} (slot {first}, length {length}), head {head}, {verdict}"
    request = int(torch.searchsorted(starts, first, right=True)) - 1
    start, end = starts[request : request + 2].tolist()
    place = f"request {request} (slot {int(slots[request])}), token {first - start} of its {end - start}, head {head}"
    tokens = [tensor[start : first + 1, head, None] for tensor in inputs[:5]]
    return f"the first wrong output is that of {place}" + _resumed_from(tokens, states[:, head], actual[first, head])


def _resumed_from(tokens: list[Tensor], states: Tensor, output: Tensor) -> str:
    """Names the one stored state, or the empty one, from which the last of these tokens would give this output."""
    candidates = F.pad(states[:_MOST_SLOTS_TRIED], (0, 0, 0, 0, 0, 1))[None]  # as the heads of one slot
    repeated = [tensor.expand(-1, candidates.shape[1], *tensor.shape[2:]) for tensor in tokens]
    outputs, _ = precise_answer((*repeated, candidates, torch.tensor([0]), torch.tensor([0, len(tokens[0])])))
    fitting = (outputs[-1].to(output.dtype) == output.cpu()).all(dim=1).nonzero()[:, 0].tolist()
    if fitting and not candidates[0, fitting].any():
        return ": it is what an empty state would give"
    return f": it is what the state in slot {fitting[0]} would give" if len(fitting) == 1 and len(output) > 3 else ""
