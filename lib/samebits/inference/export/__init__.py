"""Exports a model as a whole compressed-tensors checkpoint, which stock transformers and vLLM load."""
