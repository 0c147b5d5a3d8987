"""Holds every tensor of a checkpoint against the model that it was made from."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from samebits.core.errors import DamagedData, InputError
from samebits.core.files.model_files import ModelFiles
from samebits.core.files.tensor_files import StoredTensor
from samebits.core.verdict import Outcome, Status
from samebits.inference.checkpoints.formats import Checkpoint
from samebits.inference.checkpoints.layouts import ImportedWeight
from samebits.inference.packed.weight import WEIGHT_DTYPES, pack
from samebits.jobs.verify import rescaling
from samebits.jobs.verify.matrix import GROUP, Expectation, MatrixCheck, fail_outliers
from samebits.jobs.verify.misreadings import RESCALED
from samebits.jobs.verify.settings import changed_settings
from samebits.jobs.verify.steps import Reading
from samebits.jobs.verify.structure import outcome_of

_OFTEN_DROPPED = ("rotary_emb.inv_freq", "mtp.")
_OFTEN_ADDED = ("inv_freq", "k_scale", "v_scale", "input_scale", "input_zero_point")
_UNKNOWN_WIRING = "samebits cannot tell what should undo that in this architecture"


class Comparison:
    def __init__(self, checkpoint: Checkpoint, model: ModelFiles, device: str) -> None:
        self._checkpoint, self._model, self._device, self._weights = checkpoint, model, device, model.weights
        if not any(module in self._weights for module in checkpoint):
            raise InputError(
                f"{model.name} has none of the checkpoint's quantized layers as dense weights: is it the source?"
            )
        self._check = MatrixCheck(model, checkpoint.format.word_dim, device)
        matrices = [module for module, stored in self._weights.items() if len(stored.shape) == 2]
        self._norm_of = {module: rescaling.feeding_norm(module, self._weights) for module in matrices}
        self._producer_of = {module: rescaling.feeding_layer(module, self._norm_of) for module in matrices}
        self._consumer_of = {producer: module for module, producer in self._producer_of.items() if producer}
        self._wiring_known = any(self._norm_of.values()) and bool(self._consumer_of)
        self._row_factors: dict[str, torch.Tensor | None] = {}  # of the layers and norms that passed

    def outcomes(self) -> Iterator[Outcome]:
        """Yields an outcome for the config, for each tensor of the source, and for each that the source lacks."""
        checkpoint, judged = self._checkpoint, []
        changed = changed_settings(checkpoint.files.config, self._model.config)
        yield outcome_of(GROUP, "config.json", "\n".join(changed))
        for module in sorted(self._norm_of, key=lambda module: self._producer_of[module] is not None):
            try:
                judged.append(self._matrix(module))
            except DamagedData:  # the structure check reports it
                continue
            yield judged[-1]
        fail_outliers([outcome for outcome in judged if "typical_steps" in outcome.facts])
        matrices = {f"{module}.weight" for module in self._norm_of}
        others = (checkpoint.dense.keys() | self._model.tensors.keys()) - matrices
        for name in sorted(others, key=lambda name: name.endswith(".bias")):
            yield self._dense(name)
        for module in (module for module in checkpoint if module not in self._norm_of):
            yield outcome_of(GROUP, module, "the source has no such matrix")

    def _matrix(self, module: str) -> Outcome:
        name, expected = f"{module}.weight", self._expectation(module)
        stored, source_shape = self._checkpoint.dense.get(name), self._weights[module].shape
        if module in self._checkpoint:
            weight = self._checkpoint[module]
        else:
            as_it_was = self._dense(name)
            may_differ = expected.columns is not None or expected.columns_unknown or expected.free_rows is not None
            unchanged = as_it_was.status is Status.PASS and expected.columns is None
            if stored is None or stored.shape != source_shape or unchanged or not may_differ:
                if as_it_was.status is Status.PASS:
                    self._row_factors[module] = None
                return as_it_was
            try:
                weight = ImportedWeight(pack(stored.read()))  # a rescaled dense layer is judged as if it were rounded
            except InputError as error:
                return Outcome(GROUP, name, Status.FAIL, str(error))
        if weight.packed.shape != source_shape:
            return outcome_of(GROUP, module, f"it is {list(weight.packed.shape)}, its source {list(source_shape)}")

        if (norm := self._norm_of[module]) and expected.columns is not None:
            self._row_factors[norm] = 1 / expected.columns
        outcome, rows = self._check(module, Reading.of(weight, self._device), self._check.source(module), expected)
        if module not in self._checkpoint and not outcome.facts["rescaled"] and not expected.columns_unknown:
            return as_it_was
        if outcome.status is Status.PASS:
            self._row_factors[module] = rows
        elif outcome.facts.get("cause") == RESCALED and not self._wiring_known:
            outcome.status, outcome.message = Status.NOT_RUN, f"its channels are rescaled, and {_UNKNOWN_WIRING}"
        return outcome

    def _expectation(self, module: str) -> Expectation:
        if producer := self._producer_of[module]:
            fed, rows = rescaling.feeding_rows(self._model, module, producer), self._row_factors.get(producer)
            columns = None if rows is None or fed is None else 1 / rows[fed]
            return Expectation(columns, producer, columns_unknown=producer not in self._row_factors)
        consumer, norm = self._consumer_of.get(module), self._norm_of[module]
        free_rows = rescaling.feeding_rows(self._model, consumer, module) if consumer else None
        fits = norm and self._weights[norm].shape == self._weights[module].shape[1:]
        return Expectation(self._norm_factors(norm) if norm and fits else None, norm or "", free_rows=free_rows)

    def _norm_factors(self, norm: str) -> torch.Tensor | None:
        source, stored = self._weights[norm], self._checkpoint.dense.get(f"{norm}.weight")
        if stored is None or stored.shape != source.shape or _is_same(stored, source):
            return None
        return rescaling.norm_factors(self._model, source.read().float(), stored.read().float()).to(self._device)

    def _dense(self, name: str) -> Outcome:
        problem = self._problem_with(name)
        if problem and not self._wiring_known and name in self._checkpoint.dense and "norm" in name:
            return Outcome(GROUP, name, Status.NOT_RUN, f"{problem}; it may be rescaled, and {_UNKNOWN_WIRING}")
        return outcome_of(GROUP, name, problem)

    def _problem_with(self, name: str) -> str | None:
        stored, source = self._checkpoint.dense.get(name), self._model.tensors.get(name)
        module, _, kind = name.rpartition(".")
        if module == "lm_head" and kind == "weight":  # a tied head may be stored or not
            embeddings = (tensor for other, tensor in self._weights.items() if other.endswith("embed_tokens"))
            embedding, tied = next(embeddings, None), self._checkpoint.files.config.get("tie_word_embeddings", True)
            source, stored = source or embedding, stored or (embedding if tied else None)
        if stored is None:
            return None if any(part in name for part in _OFTEN_DROPPED) else "the checkpoint lacks it"
        if source is None:
            harmless = kind in _OFTEN_ADDED or (kind == "bias" and not stored.read().any())
            return None if harmless else "the source has no such tensor"
        if stored.shape != source.shape:
            return f"it is {list(stored.shape)}, its source {list(source.shape)}"
        factors = self._row_factors.get(module)
        if factors is not None and factors.shape == source.shape:
            return _not_rescaled_by(factors.cpu(), stored.read().float(), source.read().float(), kind)
        its_weight_failed = kind == "bias" and module in self._consumer_of and module not in self._row_factors
        return None if its_weight_failed or _is_same(stored, source) else "it is dense, and yet differs from its source"


def _not_rescaled_by(factors: torch.Tensor, stored: torch.Tensor, source: torch.Tensor, kind: str) -> str | None:
    if kind == "bias":
        # A fitted factor is good to a few per cent.
        fits = (stored - source * factors).abs() <= 0.15 * (source * factors).abs() + 1e-6
    else:
        # A norm: the layers that it feeds were held to its change, wherever that gave a factor.
        fits = stored.isfinite() & ((stored != 0) | (source.abs() < 1e-4) | (factors != 1))
    return None if fits.all() else f"element {int((~fits).nonzero()[0])} is not rescaled as the weights around it are"


def _is_same(stored: StoredTensor, source: StoredTensor) -> bool:
    """Returns whether the values are equal, allowing for a quantizer that loaded its source in another float type."""
    if not (stored.dtype in WEIGHT_DTYPES and source.dtype in WEIGHT_DTYPES):
        return stored.digest() == source.digest()
    ways = set(WEIGHT_DTYPES)
    pieces = (tensor.pieces(tensor.dtype.itemsize << 18) for tensor in (stored, source))
    for held, original in zip(*pieces, strict=True):
        held, original = held.view(stored.dtype), original.view(source.dtype)
        ways = {way for way in ways if torch.equal(original.to(way).to(stored.dtype), held)}
        if not ways:
            return False
    return True
