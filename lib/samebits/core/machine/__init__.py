"""The machine under test: which device to use, and what a receipt says about it."""
