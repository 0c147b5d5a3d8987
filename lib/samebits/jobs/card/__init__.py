"""The work of `samebits card`."""
