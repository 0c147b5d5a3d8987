"""SHA-256 of files."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from samebits.core.errors import DamagedData
from samebits.core.files.documents import StoredFile

CACHED_BYTES = 1 << 18  # a piece is hashed while it is still in the processor's cache
Item = TypeVar("Item")
Answer = TypeVar("Answer")


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def files_digest(files: Mapping[str, Path]) -> str:
    """Returns one digest over the given names and the contents of their files."""
    return listing_digest(dict(zip(files, on_all_cores(file_digest, files.values()), strict=True)))


def listing_digest(digests: Mapping[str, str]) -> str:
    """Returns the SHA-256 of what `sha256sum` prints for these names, in sorted order."""
    listing = "".join(f"{digests[name]}  {name}\n" for name in sorted(digests))
    # Surrogates from \udc80 to \udcff stand for a file name's raw bytes. The others have no bytes at all.
    listing = re.sub("[\ud800-\udc7f\udd00-\udfff]", lambda lone: ascii(lone[0]), listing)
    return hashlib.sha256(listing.encode(errors="surrogateescape")).hexdigest()


def read_verified(folder: Path, listed: StoredFile) -> memoryview:
    """Returns a listed file's bytes. They are read once, so they cannot change between the hashing and their use."""
    import numpy as np

    path = folder / listed.name
    if not path.is_file():
        raise DamagedData(f"{listed.name} is listed in the manifest, but missing")
    digest, size = hashlib.sha256(), 0
    with path.open("rb", buffering=0) as file:
        fits = os.fstat(file.fileno()).st_size == listed.bytes
        content = np.empty(listed.bytes if fits else 0, np.uint8).data  # numpy asks for huge pages
        while count := file.readinto(content[size : size + CACHED_BYTES]):
            digest.update(content[size : size + count])
            size += count
    if size != listed.bytes or digest.hexdigest() != listed.sha256:
        raise DamagedData(f"{listed.name} does not have the size and the SHA-256 that the manifest gives")
    return content


def on_all_cores(work: Callable[[Item], Answer], items: Iterable[Item]) -> Iterator[Answer]:
    """Maps `work` over threads. It is for work that releases the interpreter's lock, as hashing does."""
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        yield from pool.map(work, items)
