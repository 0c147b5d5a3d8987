"""Layer parity: finds the first site at which two runs of a model differ. Nothing here knows vLLM.

A *site* is a named tensor inside the model, such as `layers.0.mlp.down_proj`.
"""
