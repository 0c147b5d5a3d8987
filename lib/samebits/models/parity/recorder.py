"""Records what a model computes at each site, and then puts given values in its place."""

from __future__ import annotations

from collections import defaultdict

import torch

from samebits.core.errors import InputError
from samebits.models.parity.taps import is_attention
from samebits.models.parity.trace import Rows, Trace


class SubstitutionError(InputError):
    """The values that were given for a site do not fit what the model ran."""


class Recorder:
    """Records each site, and then overwrites it with the values that `feed` or `substitutes` has for it.

    `feed` is used wherever it has values. `substitutes` is strict: each of its rows must be visited exactly once, with
    its shape and dtype, and if it has any attention output, it must have every one that the model computes.
    """

    def __init__(self, feed: Trace | None = None, substitutes: Trace | None = None) -> None:
        self._feed, self._substitutes = feed or {}, substitutes or {}
        self._substitutes_attention = any(map(is_attention, self._substitutes))
        self._visits = {
            site: torch.zeros(len(rows.places), dtype=torch.int64) for site, rows in self._substitutes.items()
        }
        self._recorded: dict[str, list[Rows]] = defaultdict(list)
        for site, rows in self._substitutes.items():
            if (twice := rows.find(rows.places) != torch.arange(len(rows.places))).any():
                raise SubstitutionError(f"duplicate boundary: {_name(site, rows.places[twice])} is given twice")

    def visit(self, places: torch.Tensor, site: str, tensor: torch.Tensor, tokens: int) -> None:
        """Records one site. The tensor's first tokens are those of `places`, and any others are padding."""
        values = tensor.detach().reshape(tokens, -1)[: len(places)].to("cpu", copy=True)
        self._recorded[site].append(Rows(places, values))
        if site in self._substitutes or (self._substitutes_attention and is_attention(site)):
            self._account_for(site, places, values)
        if (given := self._substitutes.get(site) or self._feed.get(site)) is None:
            return
        if given.values.shape[1] != values.shape[1]:
            raise SubstitutionError(f"{site} is {values.shape[1]} wide, and what was given {given.values.shape[1]}")
        rows, replaced = given.find(places), tensor.reshape(tokens, -1).clone()
        replaced[(rows >= 0).nonzero().flatten()] = given.values[rows[rows >= 0]].to(replaced)
        tensor.copy_(replaced.view(tensor.shape))

    def _account_for(self, site: str, places: torch.Tensor, values: torch.Tensor) -> None:
        given = self._substitutes.get(site)
        rows = torch.full((len(places),), -1) if given is None else given.find(places)
        if given is None or (rows < 0).any():
            raise SubstitutionError(f"missing boundary: nothing was recorded for {_name(site, places[rows < 0])}")
        if given.values.dtype != values.dtype:
            raise SubstitutionError(f"{site} is {values.dtype}, and what was recorded {given.values.dtype}")
        visits = self._visits[site].index_add_(0, rows, torch.ones_like(rows))
        if (visits > 1).any():
            raise SubstitutionError(f"duplicate boundary: {_name(site, given.places[visits > 1])} was visited twice")

    def finish(self) -> Trace:
        """Returns the trace, or raises if a substitute was never used."""
        for site, visits in self._visits.items():
            if (visits == 0).any():
                unvisited = _name(site, self._substitutes[site].places[visits == 0])
                raise SubstitutionError(f"missing boundary: {unvisited} was recorded, but never visited")
        return {
            site: Rows(
                torch.cat([part.places for part in parts]), torch.cat([part.values for part in parts])
            ).in_order()
            for site, parts in self._recorded.items()
        }


def _name(site: str, places: torch.Tensor) -> str:
    return f"{site} of request {int(places[0, 0])} at position {int(places[0, 1])}"
