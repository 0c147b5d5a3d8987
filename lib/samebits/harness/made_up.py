"""Inputs that the checks make from a subject's own. The subject may refuse any of them by raising."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch

from samebits.core.bits.seeded import Seeded, powers_of_two
from samebits.core.bits.trees import tensors_in, with_tensors
from samebits.harness.scenario import Inputs, Scenario
from samebits.harness.values import is_arithmetic

_MOST_INPUTS_SCALED_ALONE = 4


def with_spikes(scenario: Scenario, inputs: Inputs) -> Inputs | None:
    """Returns the inputs with two huge entries in each row, or None if they need none or can take none.

    If the data has both signs, so do the two. They then swallow the small terms between them and cancel, so that what
    is left shows the order of summation.
    """
    bits = Seeded("spikes")

    def spiked(tensor: torch.Tensor) -> torch.Tensor:
        width = tensor.shape[-1]
        rows = tensor.reshape(-1, width).clone()
        finite = rows.nan_to_num(0, 0, 0).float()
        size = finite.abs().amax(dim=1, keepdim=True) * powers_of_two(bits.integers(7, 14, (len(rows), 1)))
        size = size.clamp(max=torch.finfo(tensor.dtype).max / 4).to(tensor.dtype)
        first = bits.integers(0, width // 2 - 1, (len(rows), 1))
        rows.scatter_(1, first, size if (finite > 0).any() else -size)
        rows.scatter_(1, bits.integers(width // 2, width - 1, (len(rows), 1)), -size if (finite < 0).any() else size)
        return torch.empty_like(tensor).copy_(rows.view(tensor.shape))

    if scenario.shows_order or scenario.one_right_answer:
        return None
    return _changed(scenario, inputs, spiked, lambda tensor: tensor.dim() > 0 and tensor.shape[-1] >= 4)


def near_twin(scenario: Scenario, inputs: Inputs) -> Inputs | None:
    """Returns the inputs with two inner values exchanged, which a cache keyed on a sum or a sample does not notice."""

    def exchanged(tensor: torch.Tensor) -> torch.Tensor:
        twin = tensor.clone()
        inner = twin.as_strided((twin.numel(),), (1,))[twin.numel() // 2 : -1]
        places = torch.stack([inner.argmin(), inner.argmax()])
        inner[places] = inner[places.flip(0)]
        return twin

    return _changed(scenario, inputs, exchanged, lambda tensor: tensor.numel() >= 6)


def with_zeros(scenario: Scenario, inputs: Inputs) -> Inputs | None:
    """Returns the inputs with every fourth float zero, which provokes in-place guards such as a clamp."""
    return _changed(scenario, inputs, lambda x: x.masked_fill(torch.arange(x.numel()).view(x.shape) % 4 == 0, 0))


def halved(scenario: Scenario, inputs: Inputs) -> Inputs | None:
    """Returns the inputs halved, which also changes those that are the same in every draw, such as a weight."""
    return _changed(scenario, inputs, lambda tensor: tensor / 2)


def scaled(scenario: Scenario, inputs: Inputs) -> Iterator[tuple[str, Inputs]]:
    """Yields the inputs times powers of two, each alone and then all together, with a name for the case.

    Only tensors with both signs are scaled. Those with one are usually scales, probabilities or decays.
    """
    tensors = tensors_in(inputs)
    signed = [n for n in _free(scenario, inputs) if (tensors[n] < 0).any() and (tensors[n] > 0).any()]
    plans = [(f"input{n}", [n], power) for n in signed[:_MOST_INPUTS_SCALED_ALONE] for power in (-9, 6, 8)]
    plans += [("all", signed, power) for power in (-4, 4) if signed]
    for name, numbers, power in plans:
        changed = [tensor * 2.0**power if n in numbers else tensor for n, tensor in enumerate(tensors)]
        if all(torch.equal(changed[n].isinf(), tensors[n].isinf()) for n in numbers):
            yield f"{name}-times-2^{power}", with_tensors(inputs, changed)


def _free(scenario: Scenario, inputs: Inputs) -> list[int]:
    """Returns the numbers of the input tensors whose values a check may change."""
    pairs = enumerate(zip(tensors_in(inputs), scenario.arguments_of(inputs), strict=True))
    return [
        n for n, (tensor, argument) in pairs if is_arithmetic(tensor) and tensor.numel() and not argument.constrained
    ]


def _changed(
    scenario: Scenario,
    inputs: Inputs,
    change: Callable[[torch.Tensor], torch.Tensor],
    suits: Callable[[torch.Tensor], bool] = lambda tensor: True,
) -> Inputs | None:
    tensors = tensors_in(inputs)
    chosen = [number for number in _free(scenario, inputs) if suits(tensors[number])]
    changed = (change(tensor) if number in chosen else tensor for number, tensor in enumerate(tensors))
    return with_tensors(inputs, changed) if chosen else None
