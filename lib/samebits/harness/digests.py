"""Digests of a case's inputs and outputs, from which `samebits compare` tells whether an upgrade changed any bytes."""

from __future__ import annotations

import hashlib
from typing import Any

import numpy as np
import torch

from samebits.core.bits.digest import tensor_digest
from samebits.core.bits.trees import leaves
from samebits.harness.rig import Rig
from samebits.harness.scenario import Inputs
from samebits.harness.values import Snapshot, one_nan

_MOST_A_CHECK = 256


def record_digests(rig: Rig, inputs: Inputs, outputs: Snapshot, made_up: bool = False) -> None:
    """Adds the digests to the findings, under the name of the running case."""
    if len(rig.findings.digests) < _MOST_A_CHECK:
        given = [_described(leaf) for _, leaf in leaves((inputs, rig.scenario.weights))]
        rig.findings.digests[rig.findings.case + "-spikes" * made_up] = {
            "inputs": hashlib.sha256(repr(given).encode()).hexdigest(),
            "outputs": tensor_digest(*(one_nan(tensor) if made_up else tensor for tensor in outputs.values())),
        }


def _described(leaf: Any) -> str:
    if isinstance(leaf, torch.Tensor | torch.Generator):
        return tensor_digest(leaf.get_state() if isinstance(leaf, torch.Generator) else leaf)
    if isinstance(leaf, np.ndarray):
        return hashlib.sha256(leaf.tobytes()).hexdigest()
    # The repr of another object may hold its address, which differs between runs.
    return repr(leaf) if isinstance(leaf, int | float | str | torch.dtype | None) else type(leaf).__name__
