"""INT4 weights: packing, dequantizing, concatenation and dispatch."""
