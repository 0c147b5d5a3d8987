"""Receipts are made to be shared, so they hold no secret, and name no host, user or absolute path."""

from __future__ import annotations

import json
import os
import pwd
import re
import socket
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, cached_property
from typing import Any
from urllib.parse import quote

from samebits.core import paths
from samebits.jobs.receipt.absolute_paths import PathShortener
from samebits.jobs.receipt.secrets import MASK, held_secrets, is_secret_name, mask_by_form

_MESSAGE_KEYS = ("message", "gaps")
_NAME_KEYS = ("group", "name")
_DIGEST = re.compile("[0-9a-f]{64}")
_UNMISTAKABLE_LENGTH = 8  # from here on, a secret is masked even in the middle of a word


class Scrubber:
    """Masks what is private in documents.

    A private value may also be an everyday word, as a user named `graph` is. Masking that everywhere would damage
    messages and the names that `compare` pairs checks by, and would hide nothing. So a word that samebits' own source
    holds is masked only where it is plainly a user, a host or a secret.
    """

    def __init__(self) -> None:
        self._paths = PathShortener()
        self._secrets, self._settings, self._names = set(held_secrets()), set[str](), dict[str, str]()
        self._scrubbed: dict[tuple[str, str], str] = {}  # a long run writes the same strings many times
        users = [os.environ.get(name) for name in ("USER", "LOGNAME", "SUDO_USER")]
        with suppress(KeyError):  # containers may run under a number with no name
            users.append(pwd.getpwuid(os.getuid()).pw_name)
        self._names |= dict.fromkeys(filter(None, users), "<user>")
        self.hide_host(socket.gethostname())

    def hide_host(self, host: str) -> None:
        short = host.partition(".")[0]
        self._names |= dict.fromkeys(filter(None, [host, "" if short.isdecimal() else short]), "<host>")
        self._forget()

    def hide_setting(self, name: str, value: object) -> None:
        """Keeps a setting's value out of messages, and out of everything else too if it is named as a secret is."""
        for key, text in _leaves(name, value):
            (self._secrets if is_secret_name(name) or is_secret_name(key) else self._settings).add(text)
        self._forget()

    def document(self, document: dict[str, Any]) -> dict[str, Any]:
        """Returns a JSON document with every string in it scrubbed, the keys too."""
        if not self._secrets.issuperset(held := set(held_secrets())):
            self._secrets |= held
            self._forget()
        return self._value(document, "")

    def _value(self, value: Any, key: str) -> Any:
        if isinstance(value, dict):
            keys = distinct(self.text(name, "name") if isinstance(name, str) else name for name in value)
            return {new: self._value(item, old) for new, (old, item) in zip(keys, value.items(), strict=True)}
        if isinstance(value, list | tuple):
            return [self._value(item, key) for item in value]
        if isinstance(value, str):
            return self.text(value, "message" if key in _MESSAGE_KEYS else "name" if key in _NAME_KEYS else "fact")
        return value

    def text(self, text: str, kind: str = "message") -> str:
        """Returns a `message`, a `name` or a `fact`, scrubbed."""
        if (text, kind) not in self._scrubbed:
            is_digest = _DIGEST.fullmatch(text) and text not in self._secrets
            self._scrubbed[text, kind] = text if is_digest else self._scrub(text, kind)
        return self._scrubbed[text, kind]

    def _scrub(self, text: str, kind: str) -> str:
        secrets, settings, names = self._patterns
        # Secrets go first, since one may hold a slash. Settings go after paths, so that a path keeps its last part.
        text = self._paths.shorten(mask_by_form(secrets.sub(MASK, text)), is_name=kind == "name")
        text = settings.sub("<value>", text) if kind == "message" else text
        return names.sub(lambda found: self._names[found[0]], text)

    @cached_property
    def _patterns(self) -> tuple[re.Pattern[str], ...]:
        """The patterns of the secrets, of the settings and of the names."""
        secrets, settings = (
            {form: _value_pattern(form) for value in values for form in _spellings(value) if not _is_everyday(form, 4)}
            for values in (self._secrets, self._settings)
        )
        return tuple(map(_any_of, (secrets, settings, {name: _name_pattern(name) for name in self._names})))

    def _forget(self) -> None:
        self._scrubbed.clear()
        vars(self).pop("_patterns", None)


def distinct(names: Iterable[Any]) -> Iterator[Any]:
    """Yields the names, numbering any that scrubbing has made equal to an earlier one."""
    seen: Counter[Any] = Counter()
    for name in names:
        seen[name] += 1
        yield name if seen[name] == 1 else f"{name} ({seen[name]})"


def _leaves(key: str, value: object) -> Iterator[tuple[str, str]]:
    """Yields each string or number of a JSON value, with the key that it stands under."""
    if isinstance(value, dict | list):
        for inner, item in value.items() if isinstance(value, dict) else ((key, item) for item in value):
            yield from _leaves(key if is_secret_name(key) else inner, item)
    elif isinstance(value, str) or is_secret_name(key):
        yield key, str(value)


def _spellings(value: str) -> set[str]:
    """Returns the ways in which a message may spell the value: whole or by the line, escaped, or as in a URL."""
    parts = {value.strip(), *(line.strip() for line in value.splitlines() if len(line) >= _UNMISTAKABLE_LENGTH)}
    return {
        form
        for part in parts
        for form in (part, repr(part)[1:-1], json.dumps(part)[1:-1], quote(os.fsencode(part), safe=""))
    }


def _whole_word(text: str) -> str:
    return rf"(?<![^\W_]){re.escape(text)}(?![^\W_])"


def _value_pattern(value: str) -> str:
    return re.escape(value) if len(value) >= _UNMISTAKABLE_LENGTH and not value.isdecimal() else _whole_word(value)


def _name_pattern(name: str) -> str:
    if not _is_everyday(name, 3):
        return _whole_word(name)
    after = "|".join(f"(?<={word}{gap})" for word in ("user", "host") for gap in ("=", "='", " '", ": "))
    return rf"{_whole_word(name)}(?=@\w)|(?:(?<=\w@)|(?<=~)|{after}){_whole_word(name)}"


def _any_of(patterns: dict[str, str]) -> re.Pattern[str]:
    """Returns one pattern that tries the longest value first."""
    return re.compile("|".join(patterns[value] for value in sorted(patterns, key=len, reverse=True)) or "(?!)")


@cache
def _is_everyday(word: str, shortest: int) -> bool:
    """Returns whether the word is too short to identify anything, is a small number, or is in samebits' source."""
    if len(word) < shortest or (word.isdecimal() and len(word) < 6) or word.lower() in ("true", "false", "none"):
        return True
    return word in _own_source() and re.search(_whole_word(word), _own_source()) is not None


@cache
def _own_source() -> str:
    files = {file for root in (paths.PACKAGE, paths.SUITES, paths.FIXTURES) for file in root.rglob("*.py")}
    return "\n".join(file.read_text("utf-8") for file in files)
