"""Drafters: the user's own function, or a Hugging Face model."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import torch

from samebits.core.bits.digest import tensor_digest
from samebits.core.errors import InputError, shortage
from samebits.core.files.python_files import import_file, split_target, user_source_digest
from samebits.inference.draft.distribution import rounded_logits, unchecked_distribution
from samebits.inference.draft.reference import TOTAL, top_ranked
from samebits.jobs.capture.records import TAP_WINDOW, SequenceData, SequenceInfo, Target
from samebits.jobs.replay.figures import Selection
from samebits.models.pretrained import Pretrained, load_pretrained

_TOKENS_AT_ONCE = 512  # fixed, so that --batch-size cannot change a model's logits


class DrafterFault(Exception):
    """The drafter raised, or what it emitted is no distribution. The verdict is `fail`."""


@dataclass(frozen=True)
class Anchors:
    """Some anchors of one sequence. At anchor P, draft i predicts token P + 2 + i from the tokens before it."""

    sequence: int
    positions: torch.Tensor  # int64 [B]
    rounds: torch.Tensor  # int64 [B]: each anchor's place in the frozen order
    depth: int
    top_k: int
    temperature: float
    _info: SequenceInfo
    _data: SequenceData

    @cached_property
    def tokens(self) -> torch.Tensor:
        """int64 [last P + depth + 1]: the sequence, up to the last token that any of these drafts may see."""
        return self._data.tokens[: int(self.positions[-1]) + self.depth + 1].to(self.positions.device, torch.int64)

    @property
    def previous(self) -> torch.Tensor:
        """int64 [B, depth]: the true token before each draft."""
        return self.tokens[self._seen]

    @cached_property
    def tap_positions(self) -> torch.Tensor:
        """int64 [B, 128]: from P - 127 to P, with -1 before the sequence's start."""
        return (self.positions[:, None] + torch.arange(1 - TAP_WINDOW, 1, device=self.positions.device)).clamp(min=-1)

    @cached_property
    def taps(self) -> torch.Tensor:
        """bfloat16 [B, 128, layers, width] at tap_positions, with zeros at -1."""
        if self._data.taps is None or self._data.tap_positions is None:
            raise InputError("the drafter reads taps, and the capture has none: capture again with --taps")
        positions = self.tap_positions.cpu()
        window = self._data.taps[(positions - self._data.tap_positions[0]).clamp(min=0)]
        return window.masked_fill_(positions[..., None, None] < 0, 0).to(self.positions.device)

    @property
    def _seen(self) -> torch.Tensor:
        return self.positions[:, None] + torch.arange(1, self.depth + 1, device=self.positions.device)


class Drafter(Protocol):
    @property
    def identity(self) -> dict[str, str]: ...

    def select(self, anchors: Anchors) -> Selection: ...

    def drafts_to_probe(self, depth: int) -> int:
        """Returns how many drafts must ignore changes to later tokens before it is taken not to read them."""


def is_function(name: str) -> bool:
    return name.endswith(".py") or ".py:" in name


def load_drafter(name: str, target: Target, device: str, dtype: str) -> Drafter:
    if is_function(name):
        file, chosen = split_target(name)
        function = getattr(import_file(file), chosen or "drafter", None)
        if not callable(function):
            raise InputError(f"{file} has no function named {chosen or 'drafter'!r}: give it as FILE.py:NAME")
        return FunctionDrafter(function, target, {"name": chosen or "drafter", "source": user_source_digest(file)})
    return ModelDrafter(load_pretrained(name, device, dtype), target)


def select_from(logits: torch.Tensor, top_k: int, temperature: float) -> Selection:
    return Selection(*unchecked_distribution(rounded_logits(logits), top_k, temperature))


def _require_vocabulary(size: int, target: Target) -> None:
    if size != target.vocab_size:
        raise InputError(
            f"the drafter has another vocabulary: {size:,} tokens, and the target has {target.vocab_size:,}"
        )


class FunctionDrafter:
    def __init__(self, function: Callable[[Anchors], Any], target: Target, identity: dict[str, str]) -> None:
        _require_vocabulary(getattr(function, "vocab_size", target.vocab_size), target)
        self._function, self._target, self.identity = function, target, identity

    def select(self, anchors: Anchors) -> Selection:
        device, shape = anchors.positions.device, (len(anchors.positions), anchors.depth)
        try:
            emitted = self._function(anchors)
        except (Exception, SystemExit) as error:
            if isinstance(error, InputError) or shortage(error):
                raise
            raise DrafterFault(f"the drafter raised {type(error).__name__}") from error  # its text may hold tokens
        parts = emitted if isinstance(emitted, tuple | list) else [emitted]
        fitting = all(isinstance(part, torch.Tensor) and part.shape[:-1] == shape for part in parts)
        if len(parts) not in (1, 2) or not fitting:
            raise DrafterFault(f"the drafter must return logits {[*shape, 'V']}, or ids and counts {[*shape, 'k']}")
        if len(parts) == 2:
            return self._checked(parts[0].to(device), parts[1].to(device))
        _require_vocabulary(parts[0].shape[-1], self._target)
        return select_from(parts[0].to(device), anchors.top_k, anchors.temperature)

    def drafts_to_probe(self, depth: int) -> int:
        return max(16, depth)

    def _checked(self, ids: torch.Tensor, counts: torch.Tensor) -> Selection:
        if ids.shape != counts.shape or not ids.numel() or not {ids.dtype, counts.dtype} <= {torch.int32, torch.int64}:
            raise DrafterFault("the drafter's ids and counts must be int64 or int32 tensors of one shape")
        ids, counts = ids.long().contiguous(), counts.long()
        for complaint, wrong in {
            "an id outside the vocabulary": (ids < 0) | (ids >= self._target.vocab_size),
            "ids that do not ascend": ids.diff(dim=-1) <= 0,
            "a count that is negative or above 2^24": (counts < 0) | (counts > TOTAL),
            "counts that do not add up to 2^24": counts.sum(dim=-1) != TOTAL,
        }.items():
            if wrong.any():
                raise DrafterFault(f"the drafter emitted {complaint}")
        return Selection(ids, counts, top_ranked(ids, counts))


class ModelDrafter:
    """A Hugging Face model. Its logits depend on the position alone, so it reads each sequence once."""

    def __init__(self, drafter: Pretrained, target: Target) -> None:
        _require_vocabulary(drafter.vocab_size, target)
        if target.tokenizer not in (None, drafter.tokenizer_digest):
            raise InputError(f"{drafter.name} has another vocabulary: its tokens are not those of {target.name}")
        self._drafter = drafter
        self._sequence: SequenceData | None = None  # the one that `_selected` is of

    @cached_property
    def identity(self) -> dict[str, str]:
        model, config = self._drafter.model, self._drafter.model.config.to_dict()
        settings = {key: value for key, value in config.items() if key[0] != "_" and "version" not in key}
        return {
            "name": self._drafter.name,
            "weights": tensor_digest(*model.state_dict().values()),
            "config": hashlib.sha256(repr(sorted(settings.items())).encode()).hexdigest(),
        }

    def select(self, anchors: Anchors) -> Selection:
        if self._sequence is not anchors._data:
            self._sequence, self._selected = anchors._data, self._read(anchors)
        rows = anchors._seen - anchors._info.gen_start
        return Selection(*(part[rows] for part in self._selected))

    def drafts_to_probe(self, depth: int) -> int:
        return 2  # each costs two readings of a sequence, and a model treats all positions alike

    def _read(self, anchors: Anchors) -> list[torch.Tensor]:
        """Returns the parts of the model's selection after each generated token of the sequence."""
        if (limit := self._drafter.max_positions) and anchors._info.length - 1 > limit:
            raise InputError(f"sequence {anchors.sequence} is longer than the drafter's {limit:,} positions")
        tokens, gen_start = anchors._data.tokens[None, :-1].to(anchors.positions.device).long(), anchors._info.gen_start
        cache, selections = None, []
        for start in range(0, tokens.shape[1], _TOKENS_AT_ONCE):
            chunk = tokens[:, start : start + _TOKENS_AT_ONCE]
            wanted = min(chunk.shape[1], start + chunk.shape[1] - gen_start)
            output, cache = self._drafter.read(chunk, cache, max(1, wanted))
            if wanted > 0:
                selections.append(select_from(output.logits[0, -wanted:], anchors.top_k, anchors.temperature))
        return [torch.cat(part) for part in zip(*(vars(selection).values() for selection in selections), strict=True)]
