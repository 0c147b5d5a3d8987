"""Small seeded models that the suites run."""
