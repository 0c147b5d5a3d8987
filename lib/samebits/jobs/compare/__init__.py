"""The work of `samebits compare`."""
