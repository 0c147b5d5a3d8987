"""Holds every tensor of a checkpoint against the model that it was made from."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache

import torch

from samebits.core.errors import InputError
from samebits.core.files.model_files import ModelFiles
from samebits.core.verdict import Outcome, Status
from samebits.inference.checkpoints.experts import Stored
from samebits.inference.checkpoints.formats import Checkpoint
from samebits.inference.checkpoints.weight import ImportedWeight
from samebits.inference.packed.weight import pack
from samebits.jobs.verify import counterparts
from samebits.jobs.verify.architecture import Architecture
from samebits.jobs.verify.completeness import is_beyond_the_layers
from samebits.jobs.verify.dense import first_stray_column, is_same, is_same_once_offset, not_rescaled_by
from samebits.jobs.verify.matrix import UNKNOWN_WIRING, Expectation, MatrixCheck, fail_outliers
from samebits.jobs.verify.misreadings import RESCALED
from samebits.jobs.verify.outcomes import AGAINST, outcome_of
from samebits.jobs.verify.settings import changed_settings
from samebits.jobs.verify.steps import Source
from samebits.jobs.verify.structure import CALIBRATED
from samebits.jobs.verify.wiring import Wiring, block_of

_BUFFERS = ("inv_freq", "position_ids", "masked_bias")  # which loaders compute anew


class Comparison:
    """`read` gives a quantized weight, or None if it is damaged, which is then reported elsewhere."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        read: Callable[[str], ImportedWeight | None],
        model: ModelFiles,
        architecture: Architecture | None,
        device: str,
    ) -> None:
        self._checkpoint, self._read, self._model, self._device = checkpoint, read, model, device
        self._architecture, self.source = architecture, counterparts.counterparts(checkpoint, model, architecture)
        self._weights = {name.removesuffix(".weight"): t for name, t in self.source.items() if name.endswith(".weight")}
        if checkpoint and not any(module in self._weights for module in checkpoint):
            raise InputError(
                f"{model.name} has none of the checkpoint's quantized layers as dense weights: is it the source?"
            )
        self._check = MatrixCheck(self._weights, checkpoint.format.word_dim)
        self._wiring = Wiring({name: t.shape for name, t in self._weights.items()}, checkpoint.dense, model.config)
        self._row_factors: dict[str, torch.Tensor | None] = {}  # of the layers and norms that passed
        self._undecided: set[str] = set()  # the layers that are rescaled in a way that is not known
        self._unpadded: dict[str, tuple[int, torch.Tensor]] = {}  # a padded MLP's size, and the source's places in it
        self._judged: dict[str, Outcome] = {}  # by matrix
        self._norm_factors = cache(self._read_norm_factors)

    def outcomes(self) -> Iterator[Outcome]:
        """Yields an outcome for each tensor of the source, for each that the source lacks, and for the config."""
        checkpoint = self._checkpoint
        matrices = [module for module, stored in self._weights.items() if len(stored.shape) == 2]
        for module in sorted(matrices, key=lambda module: (module in self._wiring.producer_of, module)):
            if outcome := self._matrix(module):
                self._judged[module] = outcome
                yield outcome
        fail_outliers([outcome for outcome in self._judged.values() if "typical_steps" in outcome.facts])
        others = (checkpoint.dense.keys() | self.source.keys()) - {f"{module}.weight" for module in matrices}
        for name in sorted(others):
            if name in self.source or not CALIBRATED.fullmatch(name.rpartition(".")[2]):
                yield self._dense(name)
        for module in sorted(checkpoint.keys() - set(matrices)):
            yield outcome_of(AGAINST, module, "the source has no such matrix")
        padded = {(len(places), size) for size, places in self._unpadded.values()}
        changed, doubtful = changed_settings(checkpoint.files, self._model, self._architecture, padded)
        if self._is_untied_without_a_head():
            changed.append("tie_word_embeddings is False, and the source's head is its embeddings: none is stored")
        doubt = doubtful and "\n".join([*doubtful, "samebits does not know this architecture's defaults"])
        yield outcome_of(AGAINST, "config.json", "\n".join(changed), doubt or None)

    def _is_untied_without_a_head(self) -> bool:
        if counterparts.find_head(self.source) or not counterparts.find_embeddings(self.source):
            return False
        if self._architecture is None:
            held, wanted = (files.config.get("tie_word_embeddings") for files in (self._checkpoint.files, self._model))
            return held is False and wanted is not False
        head = counterparts.find_head(self._architecture.shapes)
        return head is not None and head not in self._architecture.tied

    def _matrix(self, module: str) -> Outcome | None:
        if module not in self._checkpoint:
            return self._dense_matrix(module)
        weight = self._read(module)
        return None if weight is None else self._measured(module, weight, self._expectation(module))

    def _dense_matrix(self, module: str) -> Outcome:
        name, expected = f"{module}.weight", self._expectation(module)
        stored, as_it_was = self._checkpoint.dense.get(name), self._dense(name)
        must_differ = expected.columns is not None and stored is not None
        if as_it_was.status is Status.PASS and not must_differ:
            self._row_factors[module] = None
            return as_it_was
        is_padded = stored and stored.shape != self._weights[module].shape
        may_differ = expected.origin_is_damaged or expected.free_rows is not None or expected.unknown_dims
        if stored is None or not (must_differ or may_differ or is_padded):
            return as_it_was
        if must_differ and not (may_differ or is_padded or module in self._wiring.producer_of):
            return self._rescaled_dense_matrix(module, stored, expected)
        try:
            weight = ImportedWeight.of(pack(stored.read()))  # factors that are fitted need a rounding's leeway
        except InputError as error:
            return outcome_of(AGAINST, name, str(error))
        outcome = self._measured(module, weight, expected)
        if outcome.status is Status.NOT_RUN or outcome.facts.get("rescaled"):
            return outcome
        as_it_was = self._dense(name)  # by now it is known where any padding lies
        if as_it_was.status is Status.PASS:
            self._row_factors[module] = None
        return as_it_was

    def _rescaled_dense_matrix(self, module: str, stored: Stored, expected: Expectation) -> Outcome:
        """Checks a dense matrix whose column factors are known exactly, such as an MoE's router."""
        source = Source(module, self._weights[module].read().to(self._device), expected.columns)
        if (column := first_stray_column(stored.read().to(self._device), source)) is None:
            return outcome_of(AGAINST, module, None)
        outcome = outcome_of(AGAINST, module, f"column {column} is not rescaled as {expected.origin} requires")
        if is_same(stored, self._weights[module]):
            outcome.message += f"\nlikely cause: {RESCALED}: the quantizer changed what feeds it, and left it as it was"
            outcome.facts["cause"] = RESCALED
        return outcome

    def _measured(self, module: str, weight: ImportedWeight, expected: Expectation) -> Outcome:
        source_shape = self._weights[module].shape
        if weight.shape != source_shape:
            self._find_padding(module, weight)
        matrix = self._source_tensor(f"{module}.weight")
        if weight.shape != matrix.shape:
            return outcome_of(AGAINST, module, f"it is {list(weight.shape)}, its source {list(source_shape)}")
        if weight.shape != source_shape:
            expected = self._expectation(module)
        source = Source(f"{module} of {self._model.name}", matrix.to(self._device))
        outcome, rows = self._check(module, weight.to(self._device), source, expected)
        if outcome.status is Status.FAIL and self._fed_by_one_factor(module, expected):
            unscaled, _ = self._check(module, weight.to(self._device), source, replace(expected, columns=None))
            if unscaled.status is Status.PASS:
                outcome = unscaled
                self._judge_without_factors(expected.origin)
        if outcome.status is Status.PASS:
            self._row_factors[module] = rows
            if changed := self._changed_norm_beside(module, expected):
                return outcome_of(AGAINST, module, None, f"{changed} is rescaled and may feed it: {UNKNOWN_WIRING}")
        elif outcome.status is Status.NOT_RUN:
            self._undecided.add(module)
        return outcome

    def _fed_by_one_factor(self, module: str, expected: Expectation) -> bool:
        """Returns whether the feeding layer's rows were all multiplied alike, as a wrong scale would do too."""
        if expected.columns is None or module not in self._wiring.producer_of:
            return False
        logs = expected.columns.log()
        return bool((logs - logs.median()).abs().median() < max(0.015, 0.02 * abs(float(logs.median()))))

    def _judge_without_factors(self, producer: str) -> None:
        """Replaces a layer's outcome, now that it is known that nothing undoes the factor of its rows."""
        if producer in self._checkpoint and (weight := self._read(producer)):
            outcome = self._measured(producer, weight, replace(self._expectation(producer), free_rows=None))
        else:
            outcome = outcome_of(AGAINST, producer, "it is dense, and yet differs from its source by a factor")
        if outcome.status is Status.PASS:  # the factor is too slight to show there, although it did in the next layer
            outcome = outcome_of(AGAINST, producer, "its values are off by a slight factor, which nothing undoes")
        self._row_factors.pop(producer, None)
        vars(self._judged[producer]).update(vars(outcome))

    def _expectation(self, module: str) -> Expectation:
        wiring, columns, origin_is_damaged = self._wiring, None, False
        if origin := wiring.norm_of.get(module):
            columns = self._norm_factors(origin)
        elif origin := wiring.activation_of.get(module):
            columns = self._checkpoint.dense[origin].read().float().flatten().to(self._device)
            origin_is_damaged = len(columns) != self._weights[module].shape[1] or not (columns.log().isfinite()).all()
            columns = None if origin_is_damaged or (columns == 1).all() else columns
        elif origin := wiring.producer_of.get(module):
            origin_is_damaged, rows = origin not in self._row_factors, self._row_factors.get(origin)
            columns = None if rows is None else 1 / rows[self._feeding_rows(module, origin)]
        consumer = wiring.consumer_of.get(module)
        free_rows = self._feeding_rows(consumer, module) if consumer else None
        return Expectation(columns, origin or "", origin_is_damaged, free_rows, wiring.unknown_dims(module))

    def _feeding_rows(self, consumer: str, producer: str) -> torch.Tensor | None:
        size, _ = self._unpadded.get(consumer.rpartition(".")[0], (None, None))
        return self._wiring.feeding_rows(consumer, producer) if size is None else torch.arange(size)

    def _read_norm_factors(self, norm: str) -> torch.Tensor | None:
        """Returns the column factors that undo a norm's change, or None if it has not changed."""
        source, stored = self._weights[norm], self._checkpoint.dense.get(f"{norm}.weight")
        if stored is None or stored.shape != source.shape or self._is_same(norm, stored, source):
            return None
        factors = self._wiring.norm_factors(norm, source.read().float(), stored.read().float()).to(self._device)
        self._row_factors[norm] = 1 / factors
        return factors

    def _changed_norm_beside(self, module: str, expected: Expectation) -> str | None:
        """Returns a rescaled norm that may feed this matrix without samebits knowing it."""
        if 1 not in expected.unknown_dims or 0 not in expected.unknown_dims:  # the last layer of a branch has no norm
            return None
        fitting = [
            n
            for n in self._wiring.norms_in[block_of(module)]
            if self._weights[n].shape == self._weights[module].shape[1:]
        ]
        return next((norm for norm in fitting if self._norm_factors(norm) is not None), None)

    def _find_padding(self, module: str, weight: ImportedWeight) -> None:
        """Notes where the rows of zeros lie, if this is the first matrix of an MLP that was made wider."""
        parent, _, member = module.rpartition(".")
        count = self._weights[module].shape[0]
        if counterparts.PADDED_DIMS.get(member) == 0 and parent not in self._unpadded and weight.shape[0] > count:
            is_zero = torch.cat([~band.values().any(dim=1) for _, band in weight.bands()])
            if (places := counterparts.unpadded_rows(is_zero, count)) is not None:
                self._unpadded[parent] = (weight.shape[0], places)

    def _source_tensor(self, name: str) -> torch.Tensor:
        """Returns a tensor of the source, with the zeros that its MLP was padded with."""
        tensor, (parent, member, _) = self.source[name].read(), f"..{name}".rsplit(".", 2)
        dim, padding = counterparts.PADDED_DIMS.get(member), self._unpadded.get(parent[2:])
        if padding is None or dim is None or tensor.shape[dim : dim + 1] != padding[1].shape:
            return tensor
        return counterparts.padded(tensor, dim, *padding)

    def _dense(self, name: str) -> Outcome:
        problem, (module, _, kind) = self._problem_with(name), name.rpartition(".")
        may_be_rescaled = self._wiring.may_feed_unknown(module) or (kind == "bias" and module in self._undecided)
        if problem and may_be_rescaled and _have_one_shape(self._checkpoint.dense.get(name), self.source.get(name)):
            return outcome_of(AGAINST, name, None, f"{problem}; it may be rescaled, and {UNKNOWN_WIRING}")
        return outcome_of(AGAINST, name, problem)

    def _problem_with(self, name: str) -> str | None:
        stored, source = self._checkpoint.dense.get(name), self.source.get(name)
        module, _, kind = name.rpartition(".")
        if stored is None:
            return self._problem_with_absent(name)
        if source is None:
            # Scales that no matrix was held to are harmless only if they are ones.
            neutral = {"bias": 0, "scales": 1}.get(kind)
            is_neutral = neutral is not None and bool((stored.read() == neutral).all())
            harmless = kind in _BUFFERS or is_neutral or name in self._wiring.activation_scales
            return None if harmless else "the source has no such tensor"
        original = None if stored.shape == source.shape else self._source_tensor(name)
        if original is not None and stored.shape != original.shape:
            return f"it is {list(stored.shape)}, its source {list(source.shape)}"
        factors = self._row_factors.get(module)
        if factors is not None and factors.shape == stored.shape:
            return not_rescaled_by(factors.cpu(), stored.read().float(), self._source_tensor(name).float(), kind)
        its_weight_failed = module in self._wiring.consumer_of and module not in self._row_factors
        if kind == "bias" and its_weight_failed and module not in self._undecided:
            return None
        if original is None:
            same = self._is_same(module, stored, source)
        else:
            same = torch.equal(stored.read(), original.to(stored.dtype))
        return None if same else "it is dense, and yet differs from its source"

    def _is_same(self, module: str, stored: Stored, source: Stored) -> bool:
        if is_same(stored, source):
            return True
        return self._wiring.adds_one(module) and is_same_once_offset(stored.read(), source.read())

    def _problem_with_absent(self, name: str) -> str | None:
        checkpoint, architecture = self._checkpoint, self._architecture
        if name.endswith(_BUFFERS) or is_beyond_the_layers(name, self._model.config):
            return None
        if architecture:
            own = architecture.name_of(name)
            if own not in architecture.shapes and (architecture.ignores(own) or len(self.source[name].shape) == 4):
                return None  # the model does not load it, as with an old causal mask
            original = self._stored_as(architecture.tied.get(own))
        elif name == counterparts.find_head([name]) and checkpoint.files.config.get("tie_word_embeddings", True):
            original = counterparts.find_embeddings(self.source)
        else:
            original = None
        # What is tied to another tensor need not be stored, provided that the source has the two alike.
        if original in self.source and _have_one_shape(self.source[original], self.source[name]):
            tied = is_same(self.source[original], self.source[name])
            return None if tied else f"the checkpoint ties it to {original}, and in the source the two differ"
        return "the checkpoint lacks it"

    def _stored_as(self, own: str | None) -> str | None:
        """Returns the source's name for what the architecture calls `own`."""
        name_of = self._architecture.name_of if self._architecture else str
        return next((name for name in self.source if name_of(name) == own), None) if own else None


def _have_one_shape(first: Stored | None, second: Stored | None) -> bool:
    return first is not None and second is not None and first.shape == second.shape
