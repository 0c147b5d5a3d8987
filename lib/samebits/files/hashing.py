"""SHA-256 of files."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from samebits.errors import DamagedData


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def files_digest(files: Mapping[str, Path]) -> str:
    """One digest over the given names and the contents of their files."""
    names = sorted(files)
    with ThreadPoolExecutor() as pool:
        return listing_digest(dict(zip(names, pool.map(file_digest, [files[name] for name in names]), strict=True)))


def listing_digest(digests: Mapping[str, str]) -> str:
    """The SHA-256 of what `sha256sum` prints for these names, in sorted order."""
    listing = "".join(f"{digests[name]}  {name}\n" for name in sorted(digests))
    return hashlib.sha256(listing.encode(errors="surrogateescape")).hexdigest()


def read_verified(path: Path, size: int, digest: str) -> bytes:
    """The very bytes that were hashed, so nothing can change between the check and the use."""
    try:
        with path.open("rb") as file:
            content = file.read() if os.fstat(file.fileno()).st_size == size else b""
    except FileNotFoundError:
        raise DamagedData(f"{path.name} is listed in the manifest, but missing") from None
    if len(content) != size or hashlib.sha256(content).hexdigest() != digest:
        raise DamagedData(f"{path.name} does not have the size and the SHA-256 that the manifest gives")
    return content
