"""The machine under test: which device, what it is, and that the run has it to itself."""
