"""Receipts are made to be shared, so they name no host, user or absolute path."""

from __future__ import annotations

import os
import pwd
import re
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any

_FOLDERS_OF_A_PATH = re.compile(r"(?<![\w.:/~)\]>-])(?:file://)?/(?:[^\s/\"'`,;()\[\]<>]+/)+")
_FOLDERS_OF_A_QUOTED_PATH = re.compile(r"(?<=[\"'])/[^\"'\n]*/(?=[^\"'\n/]*[\"'])")
# These identify nobody, and are ordinary words in messages.
_GENERIC_NAMES = {"root", "user", "test", "localhost", "cpu", "gpu", "cuda", "torch", "vllm", "samebits", ""}


class Scrubber:
    def __init__(self) -> None:
        here, home = Path.cwd(), Path.home()
        folders = [(here, ""), (home, "~/")]
        self._known = [
            (re.compile(rf"(?<![\w./]){re.escape(str(at))}(/|\b)"), short) for at, short in folders if at.name
        ]
        host = socket.gethostname()
        self._names = {host: "<host>", host.partition(".")[0]: "<host>"}
        with suppress(KeyError):  # containers may run under a number with no name
            self._names[pwd.getpwuid(os.getuid()).pw_name] = "<user>"

    def paths(self, text: str) -> str:
        """Paths below the current or the home folder become relative to it; others keep their last part."""
        if "/" not in text:
            return text
        for pattern, short in self._known:
            text = pattern.sub(short, text)
        return _FOLDERS_OF_A_PATH.sub("", _FOLDERS_OF_A_QUOTED_PATH.sub("", text))

    def prose(self, text: str) -> str:
        text = self.paths(text)
        for name, mask in self._names.items():
            if name not in _GENERIC_NAMES and name in text:
                text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", mask, text)
        return text

    def facts(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self.facts(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.facts(item) for item in value]
        return self.paths(value) if isinstance(value, str) else value
