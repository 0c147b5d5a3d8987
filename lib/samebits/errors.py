"""The errors that samebits raises on purpose."""


class InputError(ValueError):
    """A call or a file could not be understood. Commands print the message and exit with 2."""


class DamagedData(Exception):
    """Stored data is not what its own record says it is. The verdict is `fail`."""
