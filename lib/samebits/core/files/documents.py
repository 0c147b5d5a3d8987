"""Reads JSON documents into dataclasses, which pydantic checks against their annotations."""

from __future__ import annotations

import json
import os
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, Field, TypeAdapter, ValidationError
from pydantic_core import PydanticCustomError

from samebits.core.errors import InputError

MAX_BYTES = 256 << 20
MAX_NESTING = 64
Record = TypeVar("Record")


def matching(pattern: str, meaning: str) -> AfterValidator:
    """Returns a constraint on text whose refusal gives its meaning, where pydantic's own would print the pattern."""

    def require(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise PydanticCustomError("mismatch", "Input should be {meaning}", {"meaning": meaning})
        return text

    return AfterValidator(require)


# Strict, so that neither "3" nor true is taken for a number.
Count = Annotated[int, Field(strict=True, ge=0, le=1 << 48)]
Length = Annotated[int, Field(strict=True, ge=1, le=1 << 24)]
Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Positive = Annotated[Number, Field(gt=0)]
Digest = Annotated[str, matching("[0-9a-f]{64}", "a SHA-256 in hex")]
Label = Annotated[str, Field(min_length=1)]
FileName = Annotated[str, matching(r"\w[\w.-]*", "the name of a file in this folder")]

_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


@dataclass(frozen=True, kw_only=True)
class StoredFile:
    name: FileName
    bytes: Count
    sha256: Digest


def read_document(path: Path, limit: int = MAX_BYTES) -> bytes:
    """Returns the bytes of a file or a pipe. A FIFO that nobody writes to is empty, and is not waited for."""
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        os.set_blocking(file.fileno(), True)
        if os.fstat(file.fileno()).st_size > limit or len(content := file.read(limit + 1)) > limit:
            raise InputError(f"{path} is larger than the limit of {limit >> 20} MiB")
    return content


def parse(kind: type[Record], content: bytes, path: Path) -> Record:
    """Returns the JSON in `content` as a `kind`. `path` names the document in a refusal."""
    try:
        document = json.loads(content)
        _require_shallow(document)
    except RecursionError:
        raise InputError(f"{path} cannot be used: it is nested deeper than the limit of {MAX_NESTING} levels") from None
    except ValueError as error:
        raise InputError(f"{path} cannot be used: {error}") from error
    # A format's default version is for writing: a document that is read must state its own.
    versioned = hasattr(kind, "schema") and type(document) is dict
    return validated(kind, {"schema": None} | document if versioned else document, path)


def validated(kind: type[Record], value: object, source: object) -> Record:
    """Returns `value` as a `kind`. A refusal names `source` and the field, but no value, since it may be private."""
    try:
        return _adapter(kind).validate_python(value)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"])) or "the document"
        problem = "there is no such setting" if first["type"] == "unexpected_keyword_argument" else first["msg"]
        raise InputError(f"{source} cannot be used: {field}: {problem}") from None


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Returns a JSON object's pairs as a dict, and refuses a repeated key. It is an `object_pairs_hook`."""
    if len(entries := dict(pairs)) < len(pairs):
        raise ValueError(f"{Counter(name for name, _ in pairs).most_common(1)[0][0]!r} appears twice")
    return entries


def _require_shallow(document: object) -> None:
    level: list[Any] = [document]
    for _ in range(MAX_NESTING):
        containers = (item.values() if type(item) is dict else item for item in level if type(item) in (dict, list))
        level = [item for container in containers for item in container]
    if level:
        raise RecursionError


def serialize(record: Any) -> bytes:
    """Returns a dataclass as JSON. Stored digests cover these very bytes, so the spelling must never change."""
    return json.dumps(asdict(record), indent=1).encode() + b"\n"
