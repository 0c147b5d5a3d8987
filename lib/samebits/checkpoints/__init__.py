"""Other people's INT4 checkpoints, and the verification of any checkpoint against its source."""
