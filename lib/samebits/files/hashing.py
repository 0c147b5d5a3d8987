"""SHA-256 of files."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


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
