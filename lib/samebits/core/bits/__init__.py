"""Tensors as bit patterns: comparing, explaining, hashing and seeding them."""
