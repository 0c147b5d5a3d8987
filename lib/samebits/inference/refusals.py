"""Passes a refusal on, with the name of what was refused."""

from collections.abc import Iterator
from contextlib import contextmanager

from samebits.core.errors import InputError


@contextmanager
def restated(prefix: str = "", kind: type[Exception] = InputError) -> Iterator[None]:
    """Raises an InputError of the block again as a `kind`, with `prefix` before its message."""
    try:
        yield
    except InputError as error:
        raise kind(f"{prefix}{error}") from error
