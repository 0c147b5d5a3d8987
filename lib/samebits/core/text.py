"""Shows other people's text as text: it cannot move the cursor, change colours, or start a line of the output."""

from __future__ import annotations

import logging
import re
import sys
import traceback
import warnings

# Control characters but for tab and newline, line separators, bidirectional controls, and what UTF-8 or XML forbids.
_UNPRINTABLE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def printable(text: str) -> str:
    """Returns the text with its control characters spelled out, as in `\\x1b`. Tabs and newlines stay."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str) -> str:
    """Returns printable text whose newlines are spelled out too."""
    return printable(text).replace("\n", "\\n")


def show_output(title: str, output: str) -> None:
    """Shows what other code printed, on stderr. A bar before each line sets it apart from what samebits says."""
    if lines := output.strip("\n").splitlines():
        print(f"{one_line(title)}:", *(f"  | {printable(line)}" for line in lines), sep="\n", file=sys.stderr)


def show_traceback(error: BaseException) -> None:
    show_output(type(error).__name__, "".join(traceback.format_exception(error)))


def keep_logs_as_text() -> None:
    """Makes libraries' logs and warnings printable too. transformers, for one, logs a checkpoint's tensor names."""
    format_warning = warnings.formatwarning
    warnings.formatwarning = lambda *arguments, **options: _set_apart(format_warning(*arguments, **options)) + "\n"
    logging.setLogRecordFactory(_PlainRecord)


class _PlainRecord(logging.LogRecord):
    def getMessage(self) -> str:
        return _set_apart(super().getMessage())


def _set_apart(message: str) -> str:
    uncoloured = re.sub(r"\x1b\[[\d;]*m", "", message)
    return printable(uncoloured).rstrip("\n").replace("\n", "\n  | ")
