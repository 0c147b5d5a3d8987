"""The work of `samebits check`."""
