"""The work of `samebits fleet`."""
