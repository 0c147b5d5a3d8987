"""Speculative decoding, scored offline: draft distributions, captures, anchors and scores."""
