"""The errors that samebits raises on purpose."""

from collections.abc import Sequence


class InputError(ValueError):
    """A call or a file could not be understood. Commands print the message and exit with 2."""


class DamagedData(Exception):
    """Stored data is not what its own record says it is. The verdict is `fail`."""


def some_of(names: Sequence[str]) -> str:
    """The first few names, for a message."""
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")
