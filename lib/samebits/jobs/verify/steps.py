"""How far a quantized weight lies from its source, in quantization steps, and whether a quantizer could explain that.

Error compensation, as in GPTQ, leaves single rows and columns many steps from their source, so no limit holds for one
of them. Plain rounding is recognized, and held to a limit for every element.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

from samebits.inference.checkpoints.layouts import ImportedWeight
from samebits.inference.packed.reference import split_nibbles
from samebits.inference.packed.weight import zero_points

FAR = 2.0  # errors count as no more than this in `typical`, and garbage has most of its elements beyond it
_ROUNDED, _BEYOND_ROUNDING = 0.6, 1.1  # half a step and a whole one, with room for 16-bit arithmetic
_TILE = (64, 8)  # eight columns share a word, so damage to a file covers eight at once
_LOST_ROWS = 4
_SYSTEMATIC, _WRAPPED = 0.12, 13  # in steps


@dataclass(frozen=True)
class Reading:
    """Element (n, k) is (nibbles[n, k] - zeros[n, g]) * scales[n, g], where g is groups[k]."""

    nibbles: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor
    groups: torch.Tensor
    least_step: float  # below this, the scales' own dtype is too coarse
    run: int | None  # the group size, if the groups lie in order

    @classmethod
    def of(cls, weight: ImportedWeight, device: str) -> Reading:
        packed = weight.packed.to(device)
        nibbles = split_nibbles(packed.codes, packed.shape[1])
        groups = torch.arange(packed.shape[1], device=device) // packed.group_size
        if weight.order is not None:
            places = weight.order.to(device).argsort()
            nibbles, groups = nibbles[:, places], groups[places]
        run = min(packed.group_size, len(groups)) if weight.order is None else None
        limits = torch.finfo(packed.dtype)
        least = max(8 * limits.tiny * limits.eps, 1e-30)
        return cls(nibbles, packed.scales.float(), zero_points(packed).float(), groups, least, run)

    def rows(self, chosen: slice | torch.Tensor) -> Reading:
        return replace(self, nibbles=self.nibbles[chosen], scales=self.scales[chosen], zeros=self.zeros[chosen])

    def bands(self) -> Iterator[tuple[slice, Reading]]:
        elements = 1 << (24 if self.nibbles.is_cuda else 17)
        step = _TILE[0] * max(1, elements // (_TILE[0] * len(self.groups)))
        for start in range(0, len(self.nibbles), step):
            yield (rows := slice(start, start + step)), self.rows(rows)

    def spread(self, per_group: torch.Tensor) -> torch.Tensor:
        if self.run is None:
            return per_group.index_select(1, self.groups)
        return per_group[:, :, None].expand(-1, -1, self.run).flatten(1)[:, : len(self.groups)]

    def codes(self) -> torch.Tensor:
        return self.nibbles - self.spread(self.zeros)

    def values(self) -> torch.Tensor:
        return self.codes().mul_(self.spread(self.scales))

    def in_steps(self, source: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns its values, and the source clipped to each group's range, both in steps."""
        sizes = self.scales.abs().clamp_(min=self.least_step)
        ends = torch.stack([-self.zeros, 15 - self.zeros]) * sizes.copysign(self.scales)
        # An absurd scale would round everything to zero within half a step, so the source caps the step.
        steps = sizes.minimum((source.abs().amax(dim=1, keepdim=True) / 5).clamp_(min=self.least_step))
        target = source.clamp(self.spread(ends.amin(dim=0)), self.spread(ends.amax(dim=0))).div_(self.spread(steps))
        values = self.codes().mul_(self.spread((self.scales / steps).clamp_(-1e6, 1e6)))
        return values, target.clamp_(-1e7, 1e7)


@dataclass(frozen=True)
class Errors:
    rms: float
    typical: float
    relative: float  # the error's norm over the source's
    by_row: torch.Tensor  # the rms
    largest_by_row: torch.Tensor
    lost_rows: torch.Tensor  # most elements are more than a step off
    lost_tiles: torch.Tensor  # most elements are far off
    misscaled_columns: torch.Tensor  # off by a factor, by more than error compensation ever makes of one column
    leaning_share: float  # of the columns: off by a factor, by more than chance
    factor: float  # by which the whole is off; 1 where that is within chance
    offset: float  # in steps, likewise
    wrapped_share: float  # of the rows or of the columns, whichever is less, with a code at the wrong end of its range

    @property
    def is_plain_rounding(self) -> bool:
        return bool((self.largest_by_row <= _ROUNDED).float().mean() >= 0.75)

    def facts(self) -> dict[str, object]:
        largest = float(self.largest_by_row.max())
        steps = {"rms_steps": self.rms, "typical_steps": self.typical, "largest_steps": largest}
        return {name: round(value, 3) for name, value in steps.items()} | {"rounded": self.is_plain_rounding}

    def damage(self) -> str | None:
        """Describes an error that no quantizer makes, however it was calibrated, or returns None."""
        if self.typical > 1 or self.relative > 0.5:
            return f"it is typically {self.typical:.2f} steps from its source, {self.relative:.0%} of the source's norm"
        if self.offset:
            return f"its values are {self.offset:+.2f} steps off on average, as when codes are truncated"
        if self.factor != 1:
            return f"its values are {self.factor:.2f} times their source"
        if self.wrapped_share > 0.1:
            return "all over it, codes lie at the wrong end of their range, as when they wrap for want of a clamp"
        if self.leaning_share > 0.25:
            return f"{self.leaning_share:.0%} of its columns are off by a factor"
        if self.is_plain_rounding and (largest := float(self.largest_by_row.max())) > _BEYOND_ROUNDING:
            row = int(self.largest_by_row.argmax())
            return f"it is plainly rounded, and yet an element of row {row} is {largest:.1f} steps from its source"
        if len(self.lost_rows) >= _LOST_ROWS and (runs := self.lost_rows.unfold(0, _LOST_ROWS, 1).all(dim=1)).any():
            return f"at least {_LOST_ROWS} rows from row {int(runs.nonzero()[0])} on do not follow their source"
        if self.lost_tiles.any():
            row, column = (self.lost_tiles.nonzero()[0].cpu() * torch.tensor(_TILE)).tolist()
            return f"the {_TILE[0]} rows and {_TILE[1]} columns from [{row}, {column}] on do not follow their source"
        return None


def measure(reading: Reading, source: torch.Tensor) -> Errors:
    """Returns the errors of a weight. `source` is float32 [N, K], with any rescaling already applied."""
    by_row, tiles = [], []
    by_column, sums = source.new_zeros(4, source.shape[1]), source.new_zeros(4)
    largest_by_column = source.new_zeros(source.shape[1])
    for rows, band in reading.bands():
        values, target = band.in_steps(source[rows])
        error = values - target
        size, square = error.abs(), error.square()
        by_row.append(torch.stack([square.mean(dim=1), size.amax(dim=1), (size > 1).sum(dim=1) / size.shape[1]]))
        by_column += torch.stack([part.sum(dim=0) for part in (square, error * target, target.square(), values.abs())])
        largest_by_column = largest_by_column.maximum(size.amax(dim=0))
        # GPTQ zeroes the columns whose input is always zero.
        far = ((size > FAR) & (values != 0)).float()
        padded = F.pad(far, (0, -far.shape[1] % _TILE[1], 0, -len(far) % _TILE[0]))
        tiles.append(padded.unflatten(0, (-1, _TILE[0])).sum(dim=1).unflatten(1, (-1, _TILE[1])).sum(dim=2))
        unclipped = band.values().sub_(source[rows]).square_().sum()
        sums += torch.stack([square.clamp_(max=FAR**2).sum(), unclipped, source[rows].square().sum(), error.sum()])

    squares, largest, share_off = torch.cat(by_row, dim=1)
    total, along_target, target_squares, magnitude = by_column / len(source)
    systematic = along_target.abs() / target_squares.sqrt().clamp(min=1e-20)
    noise = (total - systematic.square()).clamp(min=0).sqrt()
    chance = 6 * noise / len(source) ** 0.5
    # Values near zero round to it, and GPTQ's zeroed columns are no sign of a factor either.
    telling = (target_squares > 1) & (magnitude > 0)
    reach, along = target_squares[telling].mean(), along_target[telling].mean()
    least = _SYSTEMATIC + 6 * float(squares.mean().sqrt()) / max(1, len(source) * int(telling.sum())) ** 0.5
    offset = float(sums[3] / source.numel())
    return Errors(
        factor=1 + float(along / reach) if along.abs() / reach.sqrt() > least else 1,
        offset=offset if abs(offset) > 2 * least else 0,
        wrapped_share=min(float((part > _WRAPPED).float().mean()) for part in (largest, largest_by_column)),
        rms=float(squares.mean().sqrt()),
        typical=float((sums[0] / source.numel()).sqrt()),
        relative=float((sums[1] / sums[2].clamp(min=source.numel() * reading.least_step**2)).sqrt().nan_to_num(0, 1e6)),
        by_row=squares.sqrt(),
        largest_by_row=largest,
        lost_rows=share_off > 0.5,
        lost_tiles=torch.cat(tiles) > 0.55 * _TILE[0] * _TILE[1],
        misscaled_columns=(systematic > 0.35 + noise + chance) & (magnitude > 0),
        leaning_share=float(((systematic > _SYSTEMATIC + chance) & telling).float().mean()),
    )
