"""Reads JSON documents into dataclasses, refusing what does not fit their annotations."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, is_dataclass
from functools import cache
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from samebits.core.errors import InputError

MAX_BYTES = 256 << 20
MAX_NESTING = 64
Record = TypeVar("Record")


@dataclass(frozen=True)
class Rule:
    """For use in `Annotated`."""

    wanted: str
    holds: Callable[[Any], object]


Digest = Annotated[str, Rule("a SHA-256 in hex", re.compile(r"[0-9a-f]{64}").fullmatch)]
Label = Annotated[str, Rule("text", len)]
Count = Annotated[int, Rule("from 0 to 2^48", lambda number: 0 <= number <= 1 << 48)]
Length = Annotated[int, Rule("from 1 to 2^24", lambda number: 0 < number <= 1 << 24)]
FileName = Annotated[str, Rule("that of a file in this folder", re.compile(r"\w[\w.-]*").fullmatch)]


@dataclass(frozen=True, kw_only=True)
class StoredFile:
    name: FileName
    bytes: Count
    sha256: Digest


def read_document(path: Path, limit: int = MAX_BYTES) -> bytes:
    if path.stat().st_size > limit:
        raise InputError(f"{path} is larger than the limit of {limit >> 20} MiB")
    return path.read_bytes()


def parse(kind: type[Record], content: bytes, path: Path) -> Record:
    try:
        return as_record(kind, _shallow_json(content))
    except ValueError as error:
        raise InputError(f"{path} cannot be used: {error}") from error


def _shallow_json(content: bytes) -> Any:
    too_deep = ValueError(f"it is nested deeper than the limit of {MAX_NESTING} levels")
    try:
        document = json.loads(content)
    except RecursionError:
        raise too_deep from None
    level = [document]
    for _ in range(MAX_NESTING):
        containers = (item.values() if type(item) is dict else item for item in level if type(item) in (dict, list))
        level = [item for container in containers for item in container]
    if level:
        raise too_deep
    return document


def serialize(record: Any) -> bytes:
    return json.dumps(asdict(record), indent=1).encode() + b"\n"


def as_record(kind: Any, value: Any, where: str = "the document") -> Any:
    """Every field must be there. Messages give no value, since it may be private."""

    def require(holds: object, wanted: str) -> None:
        if not holds:
            raise ValueError(f"{where} must be {wanted}")

    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        value = as_record(arguments[0], value, where)
        require(arguments[1].holds(value), arguments[1].wanted)
    elif origin is Literal:
        require(value in arguments, " or ".join(map(repr, arguments)))
    elif origin in (Union, UnionType):  # only ever X | None
        return None if value is None else as_record(arguments[0], value, where)
    elif origin is tuple:
        require(isinstance(value, list), "a list")
        return tuple(as_record(arguments[0], item, f"an entry of {where}") for item in value)
    elif origin is dict:
        require(isinstance(value, dict), "an object")
        return {key: as_record(arguments[1], item, key) for key, item in value.items()}
    elif isinstance(kind, type) and is_dataclass(kind):
        require(isinstance(value, dict), "an object")
        return kind(**{name: as_record(field, value.get(name, ...), name) for name, field in _fields_of(kind).items()})
    elif kind is float:
        require(type(value) is int or (type(value) is float and math.isfinite(value)), "a finite number")
    elif kind is not Any:
        require(type(value) is kind, f"of type {kind.__name__}")
    return value


@cache
def _fields_of(kind: type) -> dict[str, Any]:
    return get_type_hints(kind, include_extras=True)
