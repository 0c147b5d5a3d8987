"""The work of `samebits replay`: anchors, scores and frozen runs."""
