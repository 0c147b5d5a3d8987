"""The errors that samebits raises on purpose."""


class InputError(ValueError):
    """A call or a file could not be understood. Commands print the message and exit with 2."""
