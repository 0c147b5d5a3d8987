"""The work of `samebits verify`."""
