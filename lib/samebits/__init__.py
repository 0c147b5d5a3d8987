"""samebits: does this code, on this GPU, give exactly the bytes it should?"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0.dev0"

# Loaded on first use: pytest imports this package in everyone's runs, and torch is slow to import.
_NAMES_BY_MODULE = {
    "core.errors": ["DamagedData", "InputError"],
    "core.verdict": ["Result", "Verdict"],
    "core.bits.compare": ["assert_same_bits", "find_difference"],
    "inference.packed.weight": ["PackedWeight", "concat_rows", "pack"],
    "inference.packed.groups": ["GroupWeights", "pack_model"],
    "inference.packed.linear": ["PackedLinear", "in_loop"],
    "inference.packed.dispatch": ["dense_twin", "install"],
    "inference.bundles.component": ["write_component"],
    "inference.bundles.loading": ["Bundle", "load_bundle"],
    "inference.bundles.packing": ["write_bundle"],
    "inference.export.writing": ["write_checkpoint"],
    "inference.checkpoints.formats": ["read_checkpoint"],
    "inference.scaled": ["Scaled"],
    "inference.table.fp8": ["Fp8Table"],
    "inference.table.config": ["NGramConfig"],
    "inference.table.hashing": ["ngram_ids"],
    "inference.table.embedding": ["NGramEmbedding"],
    "harness.graphs.audit": ["AuditFailure", "GraphAudit"],
    "harness.graphs.trace": ["current_trace"],
    "inference.draft.distribution": ["draft_distribution", "merge_candidates", "shard_candidates"],
    "inference.draft.draw": ["draft_draw"],
    "harness.subject": ["Subject"],
    "harness.benchmark": ["Benchmark"],
    "harness.check": ["check"],
    "harness.known_failures": ["KnownFailure"],
    "harness.adapter": ["Adapter", "UpstreamFailure"],
    "harness.contract": ["Contract"],
    "harness.problem": ["Axis", "Problem", "Recipe"],
    "harness.scenario": ["Argument", "Case", "Chunks"],
    "harness.as_tests": ["tests_for"],
}
_MODULES = {"answers": "harness.answers", "contracts": "contracts"}
_MODULE_OF = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}
__all__ = sorted([*_MODULE_OF, *_MODULES])

if TYPE_CHECKING:
    from samebits import contracts as contracts
    from samebits.core.bits.compare import assert_same_bits as assert_same_bits
    from samebits.core.bits.compare import find_difference as find_difference
    from samebits.core.errors import DamagedData as DamagedData
    from samebits.core.errors import InputError as InputError
    from samebits.core.verdict import Result as Result
    from samebits.core.verdict import Verdict as Verdict
    from samebits.harness import answers as answers
    from samebits.harness.adapter import Adapter as Adapter
    from samebits.harness.adapter import UpstreamFailure as UpstreamFailure
    from samebits.harness.as_tests import tests_for as tests_for
    from samebits.harness.benchmark import Benchmark as Benchmark
    from samebits.harness.check import check as check
    from samebits.harness.contract import Contract as Contract
    from samebits.harness.graphs.audit import AuditFailure as AuditFailure
    from samebits.harness.graphs.audit import GraphAudit as GraphAudit
    from samebits.harness.graphs.trace import current_trace as current_trace
    from samebits.harness.known_failures import KnownFailure as KnownFailure
    from samebits.harness.problem import Axis as Axis
    from samebits.harness.problem import Problem as Problem
    from samebits.harness.problem import Recipe as Recipe
    from samebits.harness.scenario import Argument as Argument
    from samebits.harness.scenario import Case as Case
    from samebits.harness.scenario import Chunks as Chunks
    from samebits.harness.subject import Subject as Subject
    from samebits.inference.bundles.component import write_component as write_component
    from samebits.inference.bundles.loading import Bundle as Bundle
    from samebits.inference.bundles.loading import load_bundle as load_bundle
    from samebits.inference.bundles.packing import write_bundle as write_bundle
    from samebits.inference.checkpoints.formats import read_checkpoint as read_checkpoint
    from samebits.inference.draft.distribution import draft_distribution as draft_distribution
    from samebits.inference.draft.distribution import merge_candidates as merge_candidates
    from samebits.inference.draft.distribution import shard_candidates as shard_candidates
    from samebits.inference.draft.draw import draft_draw as draft_draw
    from samebits.inference.export.writing import write_checkpoint as write_checkpoint
    from samebits.inference.packed.dispatch import dense_twin as dense_twin
    from samebits.inference.packed.dispatch import install as install
    from samebits.inference.packed.groups import GroupWeights as GroupWeights
    from samebits.inference.packed.groups import pack_model as pack_model
    from samebits.inference.packed.linear import PackedLinear as PackedLinear
    from samebits.inference.packed.linear import in_loop as in_loop
    from samebits.inference.packed.weight import PackedWeight as PackedWeight
    from samebits.inference.packed.weight import concat_rows as concat_rows
    from samebits.inference.packed.weight import pack as pack
    from samebits.inference.scaled import Scaled as Scaled
    from samebits.inference.table.config import NGramConfig as NGramConfig
    from samebits.inference.table.embedding import NGramEmbedding as NGramEmbedding
    from samebits.inference.table.fp8 import Fp8Table as Fp8Table
    from samebits.inference.table.hashing import ngram_ids as ngram_ids


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"samebits.{_MODULES[name]}")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'samebits' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"samebits.{_MODULE_OF[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
