"""Holds a reply against those of the other tensor-parallel ranks."""

from __future__ import annotations

import hashlib

import torch
import torch.distributed as dist

from samebits.core.bits.digest import tensor_digest


def disagreement(reply: dict[str, torch.Tensor], problem: bool, group: dist.ProcessGroup) -> str | None:
    """Returns how the ranks' replies differ or which other rank failed, or None if all is well.

    It is a collective, so every rank must call it in every audited round, whatever it found. Only digests travel.
    """
    summaries = _gather([hashlib.sha256(repr(list(reply)).encode()).digest(), bytes([problem]) * 32], group)
    for rank, (names, _) in enumerate(summaries):
        if names != summaries[0][0]:
            return f"ranks 0 and {rank} reply with different sets of tensors"
    digests = _gather([bytes.fromhex(tensor_digest(tensor)) for tensor in reply.values()], group) if reply else []
    for place, name in enumerate(reply):
        for rank, of_rank in enumerate(digests):
            if of_rank[place] != digests[0][place]:
                return f"ranks 0 and {rank} disagree, first on {name}"
    failed = [str(rank) for rank, (_, flag) in enumerate(summaries) if any(flag)]
    return f"the round failed on rank {', '.join(failed)}" if failed and not problem else None


def _gather(digests: list[bytes], group: dist.ProcessGroup) -> list[list[bytes]]:
    device = "cuda" if dist.get_backend(group) == "nccl" else "cpu"
    own = torch.tensor([list(digest) for digest in digests], dtype=torch.uint8, device=device)
    gathered = [torch.empty_like(own) for _ in range(dist.get_world_size(group))]
    dist.all_gather(gathered, own, group)
    return [[bytes(row) for row in tensor.tolist()] for tensor in gathered]
