"""Contracts supply the inputs and the right answers, and return a Subject."""

from samebits.contracts._int4_dequantize import int4_dequantize
from samebits.contracts._int4_linear import int4_linear
from samebits.contracts._shards import fused_shards

__all__ = ["fused_shards", "int4_dequantize", "int4_linear"]
