"""The work of `samebits capture`."""
