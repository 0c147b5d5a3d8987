"""The work of `samebits bench`."""
