"""samebits: does this code, on this card, give exactly the bytes it should?"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Loaded on first use: pytest imports this package in everyone's runs, and torch is slow to import.
_NAMES_BY_MODULE = {
    "errors": ["DamagedData", "InputError"],
    "verdict": ["Result", "Verdict"],
    "bits.compare": ["assert_same_bits", "find_difference"],
    "packed.weight": ["PackedWeight", "concat_rows", "pack"],
    "packed.groups": ["GroupWeights", "pack_model"],
    "packed.linear": ["PackedLinear", "in_loop"],
    "packed.dispatch": ["dense_twin", "install"],
    "bundles.component": ["write_component"],
    "bundles.loading": ["Bundle", "load_bundle"],
    "bundles.packing": ["write_bundle"],
    "checkpoints.formats": ["read_checkpoint"],
    "table.fp8": ["Fp8Table"],
    "table.config": ["NGramConfig"],
    "table.hashing": ["ngram_ids"],
    "table.embedding": ["NGramEmbedding"],
    "graphs.audit": ["AuditFailure", "GraphAudit"],
    "graphs.trace": ["current_trace"],
    "replay.distribution": ["draft_distribution", "merge_candidates", "shard_candidates"],
    "replay.draw": ["draft_draw"],
    "checks.subject": ["Subject"],
    "checks.benchmark": ["Benchmark"],
    "checks.judge": ["check"],
    "as_tests": ["tests_for"],
}
_MODULE_OF = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}
__all__ = sorted([*_MODULE_OF, "contracts"])

if TYPE_CHECKING:
    from samebits import contracts as contracts
    from samebits.as_tests import tests_for as tests_for
    from samebits.bits.compare import assert_same_bits as assert_same_bits
    from samebits.bits.compare import find_difference as find_difference
    from samebits.bundles.component import write_component as write_component
    from samebits.bundles.loading import Bundle as Bundle
    from samebits.bundles.loading import load_bundle as load_bundle
    from samebits.bundles.packing import write_bundle as write_bundle
    from samebits.checkpoints.formats import read_checkpoint as read_checkpoint
    from samebits.checks.benchmark import Benchmark as Benchmark
    from samebits.checks.judge import check as check
    from samebits.checks.subject import Subject as Subject
    from samebits.errors import DamagedData as DamagedData
    from samebits.errors import InputError as InputError
    from samebits.graphs.audit import AuditFailure as AuditFailure
    from samebits.graphs.audit import GraphAudit as GraphAudit
    from samebits.graphs.trace import current_trace as current_trace
    from samebits.packed.dispatch import dense_twin as dense_twin
    from samebits.packed.dispatch import install as install
    from samebits.packed.groups import GroupWeights as GroupWeights
    from samebits.packed.groups import pack_model as pack_model
    from samebits.packed.linear import PackedLinear as PackedLinear
    from samebits.packed.linear import in_loop as in_loop
    from samebits.packed.weight import PackedWeight as PackedWeight
    from samebits.packed.weight import concat_rows as concat_rows
    from samebits.packed.weight import pack as pack
    from samebits.replay.distribution import draft_distribution as draft_distribution
    from samebits.replay.distribution import merge_candidates as merge_candidates
    from samebits.replay.distribution import shard_candidates as shard_candidates
    from samebits.replay.draw import draft_draw as draft_draw
    from samebits.table.config import NGramConfig as NGramConfig
    from samebits.table.embedding import NGramEmbedding as NGramEmbedding
    from samebits.table.fp8 import Fp8Table as Fp8Table
    from samebits.table.hashing import ngram_ids as ngram_ids
    from samebits.verdict import Result as Result
    from samebits.verdict import Verdict as Verdict


def __getattr__(name: str) -> Any:
    if name == "contracts":
        return importlib.import_module("samebits.contracts")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'samebits' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"samebits.{_MODULE_OF[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
