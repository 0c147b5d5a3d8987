"""The solo guard, which makes sure that a run has its GPU to itself."""
