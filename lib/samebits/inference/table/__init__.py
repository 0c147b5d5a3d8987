"""FP8 embedding tables that stay on disk, and the n-gram hash that indexes them."""
