"""Contracts supply the inputs and the right answers, and return a Subject."""

from samebits.contracts._attention import attention
from samebits.contracts._attention.batch import AttentionBatch
from samebits.contracts._cache_write import cache_write
from samebits.contracts._delta_rule import delta_rule
from samebits.contracts._draft_selector import draft_selector
from samebits.contracts._experts import experts
from samebits.contracts._fp8_lookup import fp8_lookup
from samebits.contracts._gated_activation import gated_activation
from samebits.contracts._int4_dequantize import int4_dequantize
from samebits.contracts._int4_linear import int4_linear
from samebits.contracts._logit_filter import logit_filter
from samebits.contracts._ngram_ids import ngram_ids
from samebits.contracts._quantize import quantize
from samebits.contracts._rejection_sampler import rejection_sampler
from samebits.contracts._rms_norm import rms_norm
from samebits.contracts._rotary import rotary
from samebits.contracts._router import router
from samebits.contracts._scaled_linear import scaled_linear
from samebits.contracts._shards import fused_shards

__all__ = [
    "AttentionBatch",
    "attention",
    "cache_write",
    "delta_rule",
    "draft_selector",
    "experts",
    "fp8_lookup",
    "fused_shards",
    "gated_activation",
    "int4_dequantize",
    "int4_linear",
    "logit_filter",
    "ngram_ids",
    "quantize",
    "rejection_sampler",
    "rms_norm",
    "rotary",
    "router",
    "scaled_linear",
]
