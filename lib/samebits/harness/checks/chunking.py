"""The claim that a token's bytes do not depend on how its request is cut into calls."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache, partial

import torch

from samebits.core.bits.elements import as_words
from samebits.core.bits.trees import map_tensors, tensors_by_path
from samebits.harness.rig import Rig, Trials
from samebits.harness.scenario import Chunks, Inputs
from samebits.harness.values import CannotTest, Snapshot

_ROWS = (1, 2, 8)
_CHUNK_SIZES = (1, 3, 16, 37, 64)  # decode, a draft, and sizes on and off the usual tiles
_MOST_CHUNKS = 24  # of one size in a request; what comes before them is one call


def chunk_invariant(rig: Rig) -> Trials:
    scenario, chunks = rig.scenario, rig.scenario.chunks
    if chunks is None:
        raise CannotTest("only a contract whose requests can be cut into chunks takes this claim")
    whole = cache(lambda rows: (inputs := scenario.draw(rows).inputs, rig.run(inputs)))

    def trial(rows: int, size: int) -> None:
        inputs, expected = whole(rows)
        how = "one at a time, as in decode," if size == 1 else f"in chunks of {size}"
        complaint = f"tokens that come {how} give other bytes than in one call"
        rig.require_same(_run_in_chunks(rig, chunks, inputs, size, expected), expected, complaint)

    for rows in scenario.within(_ROWS):
        longest = int(chunks.starts(*scenario.draw(rows).inputs).diff().max())
        for size in _CHUNK_SIZES:
            if size < longest:
                yield f"rows={rows}-chunks-of-{size}", partial(trial, rows, size)


def _steps(lengths: torch.Tensor, size: int) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
    """Yields, for each call, the requests that still have tokens, and where their chunks start and stop."""
    first, stop = torch.zeros_like(lengths), (lengths - size * _MOST_CHUNKS).clamp(min=0)
    while (first < lengths).any():
        if len(requests := (first < stop).nonzero()[:, 0]):
            yield requests, first[requests], stop[requests]
        first, stop = stop, (stop + size).minimum(lengths)


def _run_in_chunks(rig: Rig, chunks: Chunks, inputs: Inputs, size: int, whole: Snapshot) -> Snapshot:
    """Returns the outputs of all the calls, laid out like those of the one call that gave `whole`."""
    starts = chunks.starts(*inputs).long()
    arguments = [rig.scenario.argument(position) for position in range(len(inputs))]
    written = rig.scenario.named(inputs, only_written=True)
    joined = {path: tensor.clone() for path, tensor in whole.items() if path not in written}
    for requests, first, stop in _steps(starts.diff(), size):
        bounds = zip((starts[requests] + first).tolist(), (starts[requests] + stop).tolist(), strict=True)
        tokens = torch.cat([torch.arange(low, high) for low, high in bounds])
        placed = rig.put(chunks.cut(inputs, requests, tokens, first, stop))
        outputs = rig.call(placed)
        for path, tensor in joined.items():
            as_words(tensor)[tokens] = as_words(outputs[path])
        inputs = tuple(
            map_tensors(torch.Tensor.cpu, after) if argument.written and argument.shared else before
            for argument, before, after in zip(arguments, inputs, placed, strict=True)
        )
    # What a kernel may overwrite besides its state, such as its queries, is not compared.
    for argument, value in zip(arguments, inputs, strict=True):
        joined |= tensors_by_path(argument.name, value) if argument.written and argument.shared else {}
    return whole | joined
