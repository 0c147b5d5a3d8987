"""Reads samebits' own JSON documents into typed records, refusing what does not fit."""

from __future__ import annotations

from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from samebits.errors import InputError

MAX_BYTES = 256 << 20


class Record(BaseModel):
    model_config = ConfigDict(
        strict=True, frozen=True, allow_inf_nan=False, populate_by_name=True, serialize_by_alias=True
    )


AnyRecord = TypeVar("AnyRecord", bound=Record)


def read_document(path: Path) -> bytes:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is larger than {MAX_BYTES >> 20} MiB")
    return path.read_bytes()


def parse(kind: type[AnyRecord], content: bytes, path: Path) -> AnyRecord:
    try:
        return kind.model_validate_json(content.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text") from error
    except ValidationError as error:
        first = error.errors()[0]  # without the value, which may be private
        raise InputError(
            f"{path} cannot be used: {'.'.join(map(str, first['loc'])) or 'JSON'}: {first['msg']}"
        ) from None


def serialize(record: Record) -> bytes:
    return record.model_dump_json(indent=1).encode() + b"\n"
