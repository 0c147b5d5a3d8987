"""Layer parity: what two runs of a model hold at each site, and where they first part. Nothing here knows vLLM."""
