"""Names the likely cause of a wrong tensor: the other reading of its bytes that fits the source."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache

import torch
import torch.nn.functional as F

from samebits.core.files.model_files import ModelFiles
from samebits.inference.checkpoints.layouts import AWQ_COLUMNS, reordered
from samebits.jobs.verify.steps import Errors, Reading

ZERO_POINT, NIBBLE_ORDER = "zero point off by one", "nibble order"
SWAPPED_SHARDS, SHIFTED_SCALES = "swapped shards", "shifted scales"
RESCALED = "rescaled channels"

_ORDERS = {
    "the two nibbles of each byte are exchanged": (1, 0, 3, 2, 5, 4, 7, 6),
    "each word holds its nibbles in reverse": (7, 6, 5, 4, 3, 2, 1, 0),
    "each word holds its bytes in reverse": (6, 7, 4, 5, 2, 3, 0, 1),
    "AWQ's interleaving is missing": AWQ_COLUMNS,
    "the words are interleaved as AWQ's are, once too often": tuple(map(AWQ_COLUMNS.index, range(8))),
}
_ALIKE = 0.6  # the cosine at which two vectors are taken for one
_ROWS_TO_RECOGNIZE = 4
Cause = tuple[str, str]  # its name, and the particulars
Recognizer = Callable[[Reading], str | None]


class Diagnosis:
    """Tries readings on the tensor's worst rows. `free_dim` is the dimension whose factors are not known."""

    def __init__(self, reading: Reading, source: torch.Tensor, errors: Errors, free_dim: int | None) -> None:
        self._whole, self._whole_source, self._free_dim = reading, source, free_dim
        blocks = F.pad(errors.by_row, (0, -len(source) % 8)).view(-1, 8).mean(dim=1)
        worst = blocks.topk(min(8, len(blocks))).indices.sort().values
        rows = (8 * worst[:, None] + torch.arange(8, device=source.device)).flatten()
        self._rows = rows[rows < len(source)]
        self._reading, self._source = reading.rows(self._rows), source[self._rows]
        self._misfit = misfit(self._reading.values(), self._source, free_dim)
        self._margin = 1 - max(0.05, 3 / self._source.numel() ** 0.5)

    def subtle_cause(self) -> Cause | None:
        """Looks for misreadings whose error is small enough to pass for calibration. Every tensor is searched."""
        options = list(self._subtle_readings())
        found = self._best(options, self._free_dim, self._misfit)
        if found is None and self._free_dim == 0 and self._whole.scales.shape[1] == 1:
            # With one scale a row, shifted scales look like rescaled rows.
            found = self._best(options, None, min(misfit(self._reading.values(), self._source), 1.2 * self._misfit))
        return found or self._regrouped()

    def _regrouped(self) -> Cause | None:
        """Looks for a wrong g_idx, by letting some columns each choose the group that fits them best."""
        sample = self._reading
        if self._free_dim == 1 or len(self._source) < 32:
            return None
        source = self._source if self._free_dim is None else _fitted(sample.values(), self._source, 0)
        columns = torch.linspace(0, source.shape[1] - 1, 64, device=source.device).long().unique()
        values = (sample.nibbles[:, columns, None] - sample.zeros[:, None]) * sample.scales[:, None]
        errors = (values - source[:, columns, None]) / source.norm(dim=1)[:, None, None]
        errors = errors.nan_to_num(0, 0, 0).norm(dim=0)
        stated = errors.gather(1, sample.groups[columns, None]).flatten()
        if (errors.amin(dim=1) < 0.8 * stated).float().mean() > 0.4 and misfit(sample.values(), source) < 0.8:
            return "g_idx", "its columns fit other groups than the ones that they are given"
        return None

    def gross_cause(self, word_dim: int, recognize: Recognizer) -> Cause | None:
        if found := self._best(self._reordered_readings(word_dim), self._free_dim, 0.7 * self._misfit):
            return found
        if self._misfit > 0.5 and (found := self._moved(recognize)):
            return found
        values, codes = self._reading.values(), self._reading.codes()
        by_row = self._source if self._free_dim != 0 else _fitted(values, self._source, 0)
        if misfit(values, by_row, 1) < min(0.3, 0.7 * self._misfit):
            return RESCALED, "its columns fit the source once each is multiplied by a factor, which nothing undoes"
        if misfit(values, self._source, 0) < min(0.3, 0.7 * self._misfit):
            return RESCALED, "its rows fit the source once each is multiplied by a factor, which nothing undoes"
        sums = [
            torch.zeros_like(self._reading.scales).index_add_(1, self._reading.groups, part)
            for part in (codes * self._source, codes.square())
        ]
        refitted = replace(self._reading, scales=(sums[0] / sums[1]).nan_to_num(0, 0, 0))
        if misfit(refitted.values(), self._source) < min(0.3, 0.7 * self._misfit):
            return SHIFTED_SCALES, "the codes fit the source, and the scales belong elsewhere or are damaged"
        return None

    def _best(self, options: Iterable[tuple[Cause, Reading]], free_dim: int | None, bar: float) -> Cause | None:
        fits = [(misfit(reading.values(), self._source, free_dim), cause) for cause, reading in options]
        fit, cause = min(fits, key=lambda item: item[0])
        return cause if fit < min(0.5, self._margin * bar) else None

    def _subtle_readings(self) -> Iterator[tuple[Cause, Reading]]:
        sample, scales = self._reading, self._whole.scales
        for shift, word in ((1, "low"), (-1, "high")):
            shifted = replace(sample, zeros=(sample.zeros + shift) % 16)
            yield (ZERO_POINT, f"the zero points are one too {word}"), shifted
        for shift in (1, -1):
            moves = {"one group": sample.scales.roll(shift, 1), "one row": scales[(self._rows - shift) % len(scales)]}
            moves["one place in memory"] = scales.roll(shift)[self._rows]
            for distance, moved in moves.items():
                yield (SHIFTED_SCALES, f"the scales are off by {distance}"), replace(sample, scales=moved)

    def _reordered_readings(self, word_dim: int) -> Iterator[tuple[Cause, Reading]]:
        sample = self._reading
        for particulars, order in _ORDERS.items():
            nibbles, zeros = reordered(sample.nibbles, order, word_dim), reordered(sample.zeros, order, 0)
            yield (NIBBLE_ORDER, particulars), replace(sample, nibbles=nibbles)
            both = replace(sample, nibbles=nibbles, zeros=zeros)
            yield (NIBBLE_ORDER, f"{particulars}, in the zero points too"), both
            yield (NIBBLE_ORDER, f"{particulars}, in the zero points alone"), replace(sample, zeros=zeros)
        yield ("signed nibbles", "they are two's complement, not offset"), replace(sample, nibbles=sample.nibbles ^ 8)

    def _moved(self, recognize: Recognizer) -> Cause | None:
        """Looks for the codes in another tensor of the source, and in other rows or columns of this one."""
        if other := recognize(self._whole):
            return SWAPPED_SHARDS, f"it holds the weights of {other}"
        source, some_rows = self._whole_source, self._whole.rows(slice(512)).codes()
        columns = torch.linspace(0, source.shape[1] - 1, 64, device=source.device).long().unique()
        for what, places, held, candidates in (
            ("row", self._rows, self._reading.codes(), source),
            ("column", columns, some_rows[:, columns].T, F.normalize(source[:512], dim=1).T),
        ):
            likeness, origin = (F.normalize(held, dim=1) @ F.normalize(candidates, dim=1).T).max(dim=1)
            moved = (likeness > _ALIKE) & (origin != places)
            if moved.float().mean() > 0.2:
                within_words = bool((origin // 8 == places // 8)[moved].float().mean() > 0.9)
                place, taken_from = int(places[moved][0]), int(origin[moved][0])
                cause = NIBBLE_ORDER if within_words else SWAPPED_SHARDS
                return cause, f"many {what}s moved: {place} holds {taken_from}"
        return None


def misfit(values: torch.Tensor, source: torch.Tensor, free_dim: int | None = None) -> float:
    """Returns the mean relative error of a row, after fitting one factor to each index of `free_dim`."""
    if free_dim is not None:
        source = _fitted(values, source, free_dim)
    return float(((values - source).norm(dim=1) / source.norm(dim=1)).nan_to_num(0, 2).clamp(max=2).mean())


def _fitted(values: torch.Tensor, source: torch.Tensor, free_dim: int) -> torch.Tensor:
    lengths, over = source.norm(dim=1, keepdim=True).clamp(min=1e-30), 1 - free_dim  # every row counts alike
    unit = source / lengths
    return source * ((values / lengths * unit).sum(over, True) / unit.square().sum(over, True)).nan_to_num(1, 1, 1)


def recognizer(model: ModelFiles) -> Callable[[str, Reading], str | None]:
    """Finds which other weight of the model, if any, a tensor's first rows come from."""

    @cache
    def first_rows(shape: tuple[int, ...]) -> tuple[list[str], torch.Tensor]:
        alike = {name: stored for name, stored in model.weights.items() if stored.shape == shape}
        rows = torch.stack([stored.rows(0, _ROWS_TO_RECOGNIZE).read().float() for stored in alike.values()])
        return list(alike), F.normalize(rows, dim=2).flatten(1)

    def recognize(module: str, reading: Reading) -> str | None:
        names, rows = first_rows(tuple(reading.nibbles.shape))
        held = F.normalize(reading.rows(slice(_ROWS_TO_RECOGNIZE)).codes().cpu(), dim=1)
        likeness, best = (rows @ held.flatten() / len(held)).max(dim=0)
        return names[best] if likeness > _ALIKE and names[best] != module else None

    return recognize
