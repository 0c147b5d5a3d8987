"""Subjects, and the one list of checks that judges them."""
