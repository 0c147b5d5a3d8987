"""Names the likely cause of a wrong tensor: the other reading of its bytes that fits the source."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache

import torch
import torch.nn.functional as F

from samebits.core.files.tensor_files import StoredTensor
from samebits.inference.checkpoints.experts import Stored
from samebits.inference.checkpoints.grids import FP8
from samebits.inference.checkpoints.layouts import AWQ_COLUMNS
from samebits.inference.checkpoints.weight import DecodedRows, ImportedWeight
from samebits.jobs.verify.steps import Errors, Source, spread_over

ZERO_POINT, NIBBLE_ORDER = "zero point off by one", "nibble order"
SWAPPED_SHARDS, SHIFTED_SCALES = "swapped shards", "shifted scales"
RESCALED, INVERTED = "rescaled channels", "inverted scale"

_NIBBLE_ORDERS = {
    "the two nibbles of each byte are swapped": (1, 0, 3, 2, 5, 4, 7, 6),
    "each word holds its nibbles in reverse": (7, 6, 5, 4, 3, 2, 1, 0),
    "each word holds its bytes in reverse": (6, 7, 4, 5, 2, 3, 0, 1),
    "AWQ's interleaving is missing": AWQ_COLUMNS,
    "the words are interleaved as AWQ's are, once too often": tuple(map(AWQ_COLUMNS.index, range(8))),
}
_ALIKE = 0.6  # the cosine at which two vectors are taken for one
_CORNER = (4, 128)  # the rows and columns by which a weight is recognized among the source's
_SEARCHES = 256  # each one goes through all of the source's weights, so they are rationed
Cause = tuple[str, str]  # its name, and the particulars
Recognizer = Callable[[ImportedWeight], str | None]
Readings = Iterator[tuple[Cause, DecodedRows]]


class Diagnosis:
    """Tries readings on the tensor's worst rows. `free_dim` is the dimension whose factors are not known."""

    def __init__(self, weight: ImportedWeight, source: Source, errors: Errors, free_dim: int | None) -> None:
        self._weight, self._whole_source, self._free_dim = weight, source, free_dim
        blocks = F.pad(errors.by_row, (0, -weight.shape[0] % 8)).view(-1, 8).mean(dim=1)
        # Every calibrated tensor comes here, and long rows say enough in half the number.
        worst = blocks.topk(min(8 if weight.shape[1] < 2048 else 4, len(blocks))).indices.sort().values
        rows = (8 * worst[:, None] + torch.arange(8, device=worst.device)).flatten()
        self._rows = rows[rows < weight.shape[0]]
        self._sample, self._source = weight.rows(self._rows), source[self._rows]
        self._values = self._sample.values()
        self._misfit = misfit(self._values, self._source, free_dim)
        self._margin = 1 - max(0.05, 3 / self._source.numel() ** 0.5)

    def subtle_cause(self, is_damaged: bool, took_factors: bool) -> Cause | None:
        """Looks for wrong scales and zero points, whose error can pass for calibration or for rescaled rows."""
        options = list(self._subtle_readings())
        cause, fit = self._best(options, self._free_dim, self._misfit)
        if is_damaged or took_factors:
            # Other scales must do about as well as free factors would, or the tensor is rather rescaled.
            as_it_is, *with_factors = (misfit(self._values, self._source, dim) for dim in (None, 0, 1))
            bar = min(as_it_is, 1.2 * min(fit, *with_factors) / self._margin)
            # With one scale a row, shifted scales look like rescaled rows.
            options = options if took_factors and cause is None else []
            options += [reading for reading in self._misscaled_readings() if is_damaged or reading[0][0] == INVERTED]
            cause = self._best(options, None, bar)[0] or cause
        return cause or self._regrouped()

    def gross_cause(self, word_dim: int, recognize: Recognizer) -> Cause | None:
        values, source = self._values, self._source
        if found := self._best(self._reordered_readings(word_dim), self._free_dim, 0.7 * self._misfit)[0]:
            return found
        if self._misfit > 0.5 and (found := self._moved(recognize)):
            return found
        # Free factors hide some of any damage, so they must come near what rounding alone leaves.
        bar = min(0.3 if self._weight.grid.bits == 4 else 0.08, 0.7 * self._misfit)
        by_row = source if self._free_dim != 0 else _fitted(values, source, 0)
        if misfit(values, by_row, 1) < bar:
            return RESCALED, "its columns fit the source once each is multiplied by a factor, which nothing undoes"
        if misfit(values, source, 0) < bar and self._weight.block[0] == 1:
            return RESCALED, "its rows fit the source once each is multiplied by a factor, which nothing undoes"
        levels = self._sample.levels()
        sums = [
            torch.zeros_like(self._sample.scales).index_add_(1, self._weight.group_of_column, part)
            for part in (levels * source, levels.square())
        ]
        if misfit(replace(self._sample, scales=(sums[0] / sums[1]).nan_to_num(0, 0, 0)).values(), source) < min(
            bar, self._misfit / 2
        ):
            return SHIFTED_SCALES, "the codes fit the source, and the scales belong elsewhere or are damaged"
        return None

    def _best(
        self, options: Iterable[tuple[Cause, DecodedRows]], free_dim: int | None, bar: float
    ) -> tuple[Cause | None, float]:
        """Returns the cause of the best reading, if that clearly beats `bar`, and that reading's misfit."""
        fits = [(misfit(reading.values(), self._source, free_dim), cause) for cause, reading in options]
        fit, cause = min(fits, key=lambda item: item[0], default=(math.inf, None))
        return cause if fit < min(0.5, self._margin * bar) else None, fit

    def _subtle_readings(self) -> Readings:
        weight, sample, grid = self._weight, self._sample, self._weight.grid
        zeros = torch.full_like(sample.scales, grid.middle) if sample.zeros is None else sample.zeros
        for shift, word in () if grid.is_float else ((1, "low"), (-1, "high")):
            shifted = replace(sample, zeros=(zeros + shift) % 2**grid.bits)
            yield (ZERO_POINT, f"the zero points are one too {word}"), shifted

        height, width = weight.scales.shape
        row, column = (self._rows // weight.block[0])[:, None], torch.arange(width, device=self._rows.device)
        places = {}
        for shift in (1, -1):
            places["off by one group", shift] = row * width + (column + shift) % width
            places["off by one row", shift] = (row + shift) % height * width + column
            places["off by one place in memory", shift] = (row * width + column + shift) % (height * width)
        places["transposed", 0] = column * height + row
        for (how, _), place in places.items() if height * width > 1 else ():
            moved = weight.scales.flatten()[place] * (weight.global_scale or 1)
            yield (SHIFTED_SCALES, f"the scales are {how}"), replace(sample, scales=moved)

    def _misscaled_readings(self) -> Readings:
        """Yields the reading with inverted scales if that fits, else the one with all scales off by one factor."""
        sample, global_scale = self._sample, self._weight.global_scale
        inverted = replace(sample, scales=1 / sample.scales)
        if misfit(inverted.values(), self._source) < 0.3:
            yield (INVERTED, "the values must be divided by the scales"), inverted
            return
        values, source = self._values.double(), self._source.double()
        factor = float(((values * source).sum(dim=1) / source.square().sum(dim=1)).nanmedian())
        if not 0 < factor < math.inf or max(factor, 1 / factor) < 1.01:
            return

        def is_about(other: float) -> bool:
            return abs(math.log(factor / other)) < 0.03

        power = round(math.log2(factor))
        if global_scale is not None and is_about(global_scale**2):
            cause = INVERTED, "the global scale multiplies where it should divide, or the reverse"
        elif global_scale == 1:
            cause = "lost global scale", f"it is 1, and the values are {factor:.3g} times their source"
        elif global_scale is not None or (self._weight.scales.numel() == 1 and not (power and is_about(2.0**power))):
            how = "as when fused layers or experts are given the scale of one of them"
            cause = "collapsed global scale", f"every value is {factor:.3g} times its source, {how}"
        elif self._weight.grid.is_float and power and is_about(2.0**power):
            hint = ", as when E4M3FNUZ is taken for E4M3" if self._weight.grid is FP8 and abs(power) == 1 else ""
            cause = "wrong exponent bias", f"every value is 2^{power} times its source{hint}"
        else:
            cause = "scales off by a factor", f"every value is {factor:.3g} times its source"
        yield cause, replace(sample, scales=sample.scales / factor)

    def _reordered_readings(self, word_dim: int) -> Readings:
        sample, grid = self._sample, self._weight.grid
        for particulars, order in _NIBBLE_ORDERS.items() if grid.bits == 4 else ():
            moved = replace(sample, codes=_reordered(sample.codes, order, word_dim))
            yield (NIBBLE_ORDER, particulars), moved
            if sample.zeros is not None:
                zeros = _reordered(sample.zeros, order, 0)
                yield (NIBBLE_ORDER, f"{particulars}, in the zero points too"), replace(moved, zeros=zeros)
                yield (NIBBLE_ORDER, f"{particulars}, in the zero points alone"), replace(sample, zeros=zeros)
        if not grid.is_float:
            cause = (
                f"signed {'nibbles' if grid.bits == 4 else 'bytes'}",
                "two's complement and offset codes are mixed up",
            )
            yield cause, replace(sample, codes=sample.codes ^ grid.middle)

    def _regrouped(self) -> Cause | None:
        """Looks for a wrong g_idx, by letting some columns each choose the group that fits them best."""
        sample = self._sample
        if self._free_dim == 1 or len(self._source) < 32 or self._weight.grid.is_float or sample.scales.shape[1] == 1:
            return None
        source = self._source if self._free_dim is None else _fitted(self._values, self._source, 0)
        columns = spread_over(source.shape[1], 64, source.device)
        zeros = self._weight.grid.middle if sample.zeros is None else sample.zeros[:, None]
        values = (sample.codes[:, columns, None].float() - zeros) * sample.scales[:, None]
        errors = (values - source[:, columns, None]) / source.norm(dim=1)[:, None, None]
        errors = errors.nan_to_num(0, 0, 0).square().sum(dim=0).sqrt()
        stated = errors.gather(1, self._weight.group_of_column[columns, None]).flatten()
        if (errors.amin(dim=1) < 0.8 * stated).float().mean() <= 0.4 or misfit(self._values, source) >= 0.8:
            return None
        return "g_idx", "its columns fit other groups than the ones that they are given"

    def _moved(self, recognize: Recognizer) -> Cause | None:
        """Looks for the codes in another tensor of the source, and in other rows or columns of this one."""
        if other := recognize(self._weight):
            return SWAPPED_SHARDS, f"it holds the weights of {other}"
        source, first_rows = self._whole_source, slice(256)
        columns = spread_over(self._weight.shape[1], 64, self._rows.device)
        for what, places, held, candidates in (
            ("row", self._rows, self._sample.levels()[:, :256], source.first_columns(256)[:]),
            (
                "column",
                columns,
                self._weight.rows(first_rows).levels()[:, columns].T,
                F.normalize(source[first_rows]).T,
            ),
        ):
            likeness, origin = (F.normalize(held) @ F.normalize(candidates).T).max(dim=1)
            moved = (likeness > _ALIKE) & (origin != places)
            if moved.float().mean() > 0.2:
                within_words = bool((origin // 8 == places // 8)[moved].float().mean() > 0.9)
                cause = NIBBLE_ORDER if within_words and self._weight.grid.bits == 4 else SWAPPED_SHARDS
                return cause, f"many {what}s moved: {int(places[moved][0])} holds {int(origin[moved][0])}"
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


def _reordered(nibbles: torch.Tensor, order: Sequence[int], dim: int) -> torch.Tensor:
    """Returns the nibbles with every run of 8 along `dim` in this order. What is left over stays as it is."""
    size = nibbles.shape[dim]
    index = torch.arange(size)
    index[: size - size % 8] = index[: size - size % 8].view(-1, 8)[:, list(order)].flatten()
    return nibbles.index_select(dim, index.to(nibbles.device))


def recognizer(weights: Mapping[str, Stored]) -> Callable[[str, ImportedWeight], str | None]:
    """Returns a function that finds which other of these weights, if any, a module's codes come from."""
    searches_left = _SEARCHES

    def corner(stored: Stored) -> torch.Tensor:
        first_rows = stored.rows(0, _CORNER[0]) if isinstance(stored, StoredTensor) else stored
        return F.normalize(first_rows.read()[: _CORNER[0], : _CORNER[1]].float()).flatten().bfloat16()

    @cache
    def corners(shape: tuple[int, ...]) -> tuple[list[str], torch.Tensor]:
        names = [name for name, stored in weights.items() if stored.shape == shape]
        return names, torch.stack([corner(weights[name]) for name in names])

    def recognize(module: str, weight: ImportedWeight) -> str | None:
        nonlocal searches_left
        if weights[module].shape != weight.shape or (searches_left := searches_left - 1) < 0:
            return None
        names, stack = corners(weight.shape)
        held = F.normalize(weight.rows(slice(_CORNER[0])).levels()[:, : _CORNER[1]].cpu())
        likeness, best = (stack @ held.flatten().bfloat16() / len(held)).max(dim=0)
        return names[best] if likeness > _ALIKE and names[best] != module else None

    return recognize
