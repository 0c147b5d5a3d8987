"""Bundles: a model's packed projections, bound by SHA-256 to that model and to their calibration."""
