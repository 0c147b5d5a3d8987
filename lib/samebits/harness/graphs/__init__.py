"""CUDA graphs: capture with eager breaks, and the audit of a live worker."""
