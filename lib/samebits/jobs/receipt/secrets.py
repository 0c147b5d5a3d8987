"""Finds secrets: those that this machine holds, by their values, and any others by their form.

Every pattern here either starts at a fixed word or has a bounded reach, so the time is linear in the text.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from samebits.core.workers import variables_set_by_children

MASK = "<secret>"

# Not MAX_TOKENS or TOKENIZERS_PARALLELISM, and not a name that says where a secret is kept.
_SECRET_NAME = re.compile(
    r"token(?!s|iz)|secret|pass(?:word|wd|phrase)|credential|(?:api|access|private)[_-]?key"
    r"|(?:^|[_-])(?:key|pat|pass|auth|authorization|cookie|dsn|webhook(?:_url)?)\d*$|[_-]pwd$",
    re.IGNORECASE,
)
_PLACE_NAME = re.compile(r"_(?:path|file|dir)$", re.IGNORECASE)
# A password may hold `/` and `@`, but `host:8080/model@main` has none.
_URL_USER = re.compile(r"(?<=://)(?:[^\s/:]*:(?!\d+/)\S{1,256}|[^\s/]+)(?=@)")
_URL_QUERY = re.compile(r"[?#][\w.%\[\]-]{1,64}=(?:<secret>|[^\s\"'`)>])*")
_QUERY_VALUE = re.compile(r"=[^&]+")
_TOKEN_SHAPES = re.compile(
    r"(?<![A-Za-z0-9])(?:"
    r"(?:hf|api_org|gh[pousr]|npm|[sr]k_live)_[A-Za-z0-9]{20,}"
    r"|(?:github_pat_|glpat-|nvapi-|pypi-AgE|xox[abeprs]-|AIza|ya29\.)[\w-]{20,}"
    r"|(?<=hooks\.slack\.com/services/)[\w/]+|sk-(?=[\w-]{0,32}[A-Z\d])[\w-]{20,}|A[KS]IA[A-Z0-9]{16}"
    r"|(?<![_-])eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*"
    r")|-----BEGIN [A-Z ]{0,24}PRIVATE KEY-----(?s:.*?)(?:-----END [A-Z ]{0,24}PRIVATE KEY-----|\Z)"
)
_HEADER = re.compile(
    r"((?:authorization|cookie)\\?[\"']?[ \t]{0,4}[:=][ \t]{0,4}(?:b?\\?[\"'])?)[^\r\n\"']+"
    r"|(\bbearer )(?=[\w.~+/-]{0,64}\d|[\w.~+/-]{16})[\w.~+/=-]+",
    re.IGNORECASE,
)
_ASSIGNED = re.compile(
    r"(?P<option>--[\w-]{0,32}?)?"
    r"(?:(?P<sure>pass(?:word|wd|phrase)|secret|(?:api|access|private|secret|account)[_-]?key|(?<=[_-])pwd"
    r"|(?:hf|hub|access|auth|api|refresh|session|security|private)[_-]?token)"
    r"|token|credentials?|(?<![a-z])(?:auth|(?P<key>key)))"
    r"(?:\\?[\"']?[ \t]{0,4}[:=][ \t]{0,4}|(?(option) |(?!)))(?:b?\\?(?=[\"']))?"
    r"(?P<value>\"[^\"\n]{1,4096}\"|'[^'\n]{1,4096}'|[^\s\"',;)}\]]+)",
    re.IGNORECASE,
)
_RANDOM_TOKEN = re.compile(r"(?!torch\.)(?=.*\d)(?=.*[A-Za-z])[^<\[(]{8,}|[\w+/=-]{12,}")
_RANDOM_KEY = re.compile(r"(?=.*\d)[A-Za-z\d+/=]{20,}")  # most keys here are the names of tensors
_MAY_ASSIGN = re.compile(r"[:=]|--|earer ", re.IGNORECASE)


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name)) and not _PLACE_NAME.search(name)


def held_secrets() -> Iterator[str]:
    """Yields the values of variables that are named as secrets are, the passwords in others, and the hub's token."""
    from huggingface_hub import constants

    for name, value in [*os.environ.items(), *variables_set_by_children]:
        is_count = "token" in name.lower() and re.fullmatch(r"\d{1,9}", value)  # such as MAX_TOKEN_LENGTH
        if is_secret_name(name) and not is_count:
            yield value
        for user in _URL_USER.findall(value):
            password = user.partition(":")[2] or user
            yield from (password, unquote(password))
    with suppress(OSError, ValueError):
        if (token_file := Path(constants.HF_TOKEN_PATH)).is_file():
            yield token_file.read_text()


def mask_by_form(text: str) -> str:
    """Returns the text without the credentials and query values of URLs, well-known tokens, and assigned secrets."""
    text = _TOKEN_SHAPES.sub(MASK, _URL_USER.sub(MASK, text))
    if not _MAY_ASSIGN.search(text):  # most names do not, and a receipt may hold a million
        return text
    text = _HEADER.sub(lambda found: (found[1] or found[2]) + MASK, text)
    text = _ASSIGNED.sub(_mask_assigned, text)
    return _URL_QUERY.sub(lambda found: _QUERY_VALUE.sub(f"={MASK}", found[0]), text)


def _mask_assigned(found: re.Match[str]) -> str:
    """Masks the value of `password=...` or `--token ...`. In this field, a short `token=17` is no secret."""
    value, start = found["value"].strip("\"'"), found.start("value")
    if value and (found["sure"] or (_RANDOM_KEY if found["key"] else _RANDOM_TOKEN).fullmatch(value[:64])):
        return found.string[found.start() : start] + found["value"].replace(value, MASK, 1)
    return found[0]
