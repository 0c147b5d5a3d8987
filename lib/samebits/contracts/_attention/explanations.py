"""Says what a wrong output of attention means: which query it belongs to, and what happened to which key."""

from __future__ import annotations

from itertools import product

import torch

from samebits.contracts._attention.paging import Paging
from samebits.core.bits.difference import Difference

_MOST_CANDIDATES = 128


def which_query(paging: Paging, difference: Difference, actual: torch.Tensor) -> str:
    token, head, _ = difference.samples[0].index
    return paging.describe_query(token, head)


def wrong_rescaling(paging: Paging, difference: Difference, actual: torch.Tensor) -> str:
    advice = "its scores rise slowly along the keys: look at how tiles and splits are rescaled to a new maximum"
    return f"{which_query(paging, difference, actual)}:\n  {advice}"


def _first_wrong(difference: Difference, actual: torch.Tensor) -> tuple[int, int, torch.Tensor]:
    token, head, _ = difference.samples[0].index
    return token, head, actual[token, head].cpu().double()


def wrong_key(
    paging: Paging,
    values: torch.Tensor,
    slots: torch.Tensor,
    share: torch.Tensor,
    difference: Difference,
    actual: torch.Tensor,
) -> str:
    """Looks for the output among the cache's values. `slots` are the sought ones, and `share` their weights."""
    token, head, row = _first_wrong(difference, actual)
    sought, kv_head = int(slots[token, head]), int(paging.kv_head[head])
    start = (
        f"{paging.describe_query(token, head)}:\n  it should give the value of {paging.describe_slot(sought, token)}"
    )
    if not row.isfinite().all():
        return f"{start}, and gives NaN or infinity"
    # A sink takes its share of the sought key's weight, and next to nothing from a key that scores higher.
    for factor in {float(share[token, head]), float(share.max())}:
        for slot, other_head in (values == (row / factor).to(values.dtype)).all(dim=2).nonzero().tolist()[:1]:
            if (slot, other_head) != (sought, kv_head):
                heads = f", from key head {other_head} in place of {kv_head}" * (other_head != kv_head)
                return f"{start},\n  and gives that of {paging.describe_slot(slot, token)}{heads}"
    right = values[sought, kv_head].double() * share[token, head]
    if ((row - right).abs() <= right.abs().max() / 16).all():
        return f"{start}, and is near it, but not the same"
    return f"{start}, and gives no single key's value: that key was lost, or others were weighed in"


def miscounted_keys(
    paging: Paging, marks: torch.Tensor, one_key: torch.Tensor, difference: Difference, actual: torch.Tensor
) -> str:
    """Finds a run of keys that is missing from the mean, or is too much. Its sum is one mark less another."""
    token, head, row = _first_wrong(difference, actual)
    request, first, last = (int(column[token]) for column in (paging.request, paging.first, paging.last))
    start = f"{paging.describe_query(token, head)}:\n  all its scores are equal"
    if not row.isfinite().all():
        return f"{start}, and it gives NaN or infinity"
    stored = -(-int(paging.kv_lengths[request]) // paging.page_size) * paging.page_size
    slots = paging.slots(request, torch.arange(stored))
    # Entry j is the mark before key j.
    before = marks[torch.cat([paging.previous_slot[slots[:1]], slots]), int(paging.kv_head[head])].float()
    right = before[last + 1] - before[first]
    counted = row.abs()[row.abs() > row.abs().max() / 4]
    excess = (row / (counted.min() if len(counted) else 1)).round().float() - right
    if not excess.any():
        if not right.any():
            return f"{start}, and it does not give their mean"
        ratio = float(row @ right.double() / right.square().sum() / one_key[token, head])
        return f"{start}, and it gives {ratio:.4g} times their mean: the weights do not add up as they should"
    fit = before @ excess
    ends = product(*((fit == best).nonzero()[:_MOST_CANDIDATES, 0].tolist() for best in (fit.max(), fit.min())))
    added, taken = next(((a, b) for a, b in ends if torch.equal(before[a] - before[b], excess)), (0, 0))
    if added == taken:
        return f"{start}, and it does not give their mean: several keys were lost, counted twice or misread"
    low, high = min(added, taken), max(added, taken) - 1
    keys = f"key {low:,} was" if low == high else f"keys {low:,} to {high:,} were"
    if added < taken:
        return f"{start}, and {keys} lost"
    return f"{start}, and {keys} {'counted twice' if first <= low and high <= last else 'seen, although hidden'}"


def wrong_weights(
    paging: Paging, precise: torch.Tensor, levels: torch.Tensor, difference: Difference, actual: torch.Tensor
) -> str:
    """Gives the error for the keys of each weight, which have columns of their own."""
    token, head, row = _first_wrong(difference, actual)
    errors = [
        f"{float(row[grade :: len(levels)].sum() / right - 1):+.1%} at {-0.693 * level + 0:.2f}"
        for grade, level in enumerate(levels.tolist())
        if (right := precise[token, head, grade :: len(levels)].sum())
    ]
    return (
        f"{paging.describe_query(token, head)}:\n"
        f"  the weights of its keys are off, by their scores: {', '.join(errors)}\n"
        "  look at the scale, any softcap or sink, and how tiles and splits are rescaled"
    )
