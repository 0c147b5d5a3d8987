"""Whether a captured sequence is consistent with itself. The messages reach receipts, so they name no token."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from samebits.core.errors import DamagedData
from samebits.core.files.documents import StoredFile
from samebits.jobs.capture.records import CaptureManifest, SequenceData, SequenceInfo, tapped_positions, tokens_digest

_MASS_SLACK = 2.0**-18  # what float32 storage can cost the total, with room to spare


def require_room(manifest: CaptureManifest, infos: Iterable[SequenceInfo], shard: StoredFile) -> None:
    """Raises DamagedData if the stated lengths cannot fit in the shard, before memory is spent on their word."""
    bytes_a_step = 4 * (2 + 2 * manifest.top_ids)  # a log-probability, a residual, and the top ids with theirs
    if sum(4 * info.length + bytes_a_step * max(0, info.length - info.gen_start) for info in infos) > shard.bytes:
        raise DamagedData(f"{shard.name} is too small for the lengths that its sequences are said to have")


def require_sound(manifest: CaptureManifest, info: SequenceInfo, data: SequenceData) -> None:
    def require(holds: object, complaint: str) -> None:
        if not holds:
            raise DamagedData(f"sequence {info.id}: {complaint}")

    generated, tapped = info.length - info.gen_start, tapped_positions(info.gen_start, info.length)
    require(generated >= 0, "generation starts after its end")
    layouts: dict[str, tuple[torch.dtype, tuple[int, ...]]] = {
        "tokens": (torch.int32, (info.length,)),
        "logprobs": (torch.float32, (generated,)),
        "top_ids": (torch.int32, (generated, manifest.top_ids)),
        "top_logprobs": (torch.float32, (generated, manifest.top_ids)),
        "residuals": (torch.float32, (generated,)),
    }
    if manifest.tap_layers:
        width = 0 if data.taps is None or not data.taps.dim() else data.taps.shape[-1]
        layouts["taps"] = (torch.bfloat16, (len(tapped), len(manifest.tap_layers), width))
        layouts["tap_positions"] = (torch.int32, (len(tapped),))
    for name, tensor in vars(data).items():
        found = None if tensor is None else (tensor.dtype, tuple(tensor.shape))
        require(found == layouts.get(name), f"{name} should be {layouts.get(name)}")

    require(tokens_digest(data.tokens) == info.tokens_sha256, "its tokens do not have their SHA-256")
    for ids in (data.tokens, data.top_ids):
        require(((ids >= 0) & (ids < manifest.target.vocab_size)).all(), "an id is outside the vocabulary")
    require(data.top_ids.sort(dim=1).values.diff(dim=1).all(), "a row of its top ids has a repeat")
    require(((data.logprobs <= 0) & data.logprobs.isfinite()).all(), "a token's log-probability is impossible")
    mass = data.top_logprobs.double().exp().sum(dim=1) + data.residuals
    require((((mass - 1).abs() <= _MASS_SLACK) & (data.residuals >= 0)).all(), "a distribution does not add up to 1")
    is_sampled = data.top_ids == data.tokens[info.gen_start :, None]
    outside_and_less_likely = ~is_sampled.any(dim=1) & (data.logprobs <= data.top_logprobs.amin(dim=1))
    inside_and_equal = (is_sampled & (data.top_logprobs == data.logprobs[:, None])).any(dim=1)
    require((inside_and_equal | outside_and_less_likely).all(), "its log-probabilities do not line up with its tokens")
    if data.taps is not None and data.tap_positions is not None:
        require(data.tap_positions.tolist() == list(tapped), "its taps are not at the positions that anchors need")
        require(data.taps.isfinite().all(), "its taps are not finite")
