"""The inference library: packed INT4 weights, bundles, checkpoint formats, FP8 tables and the draft kernels."""
