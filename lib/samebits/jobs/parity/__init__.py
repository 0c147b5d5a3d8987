"""The work of `samebits parity`."""
