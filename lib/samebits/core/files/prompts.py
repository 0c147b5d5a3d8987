"""Reads prompts: plain text with one a line, or JSON Lines."""

from __future__ import annotations

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samebits.core.errors import InputError
from samebits.core.files.documents import MAX_BYTES, without_repeats

DEFAULT_LABEL = "default"
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_SPELLINGS = {"text": "prompt", "source": "sources"}


@dataclass(frozen=True)
class Prompt:
    line: int
    text: str
    family: str
    split: str
    sources: tuple[str, ...]


def read_prompts(path: Path) -> list[Prompt]:
    with path.open(encoding="utf-8-sig") as file:
        try:
            content = file.read(MAX_BYTES + 1)
        except UnicodeDecodeError as error:
            raise InputError(f"{path} is not UTF-8 text (byte {error.start:,}): save it as UTF-8") from error
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} is larger than {MAX_BYTES >> 20} MiB")
    if "\0" in content:
        raise InputError(f"{path} holds NUL characters, as UTF-16 does: save it as UTF-8")
    # Files that were joined with `cat` have a byte-order mark on inner lines too.
    lines = [(number, line.lstrip("\ufeff").strip()) for number, line in enumerate(content.split("\n"), start=1)]
    lines = [(number, line) for number, line in lines if line]
    if not lines:
        raise InputError(f"{path} holds no prompt")
    if path.suffix.lower() in _JSON_SUFFIXES or re.match(r'\{\s*"', lines[0][1]):
        return [_from_json(f"{path}, line {number}", number, line) for number, line in lines]
    return [Prompt(number, line, DEFAULT_LABEL, DEFAULT_LABEL, _own_source(line)) for number, line in lines]


def _from_json(where: str, number: int, line: str) -> Prompt:
    try:
        entry = json.loads(line, object_pairs_hook=_fields)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where} is not one whole JSON object, as each line must be: {error}") from error
    if not isinstance(entry, dict) or not isinstance(text := entry.get("prompt"), str) or not text.strip():
        raise InputError(f'{where} must be an object with text under "prompt"')
    listed = entry.get("sources")
    sources = [_label(where, "sources", source) for source in (listed if isinstance(listed, list) else [listed])]
    family, split = (_label(where, key, entry.get(key)) or DEFAULT_LABEL for key in ("family", "split"))
    if any("\ud800" <= character <= "\udfff" for part in (text, family, split, *sources) for character in part):
        raise InputError(f"{where} holds half of a surrogate pair, which is no character")
    return Prompt(number, text, family, split, tuple(sorted(set(filter(None, sources)))) or _own_source(text))


def _fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = without_repeats([(key.strip().lower(), value) for key, value in pairs])
    return {_SPELLINGS[key]: fields[key] for key in _SPELLINGS if key in fields} | fields


def _label(where: str, key: str, value: object) -> str:
    if value is not None and type(value) not in (str, int):
        raise InputError(f'{where}: "{key}" must be text, not {type(value).__name__}')
    return "" if value is None else str(value).strip()


def _own_source(text: str) -> tuple[str, ...]:
    return (f"prompt:{hashlib.sha256(text.encode()).hexdigest()}",)
