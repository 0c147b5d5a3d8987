"""Readers of other tools' quantized checkpoints."""
