"""The kernels of a speculative-decoding drafter: its distribution and its keyed draw."""
