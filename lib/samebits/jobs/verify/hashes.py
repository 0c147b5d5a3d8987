"""Checks the files whose SHA-256 is known: from their name in the hub's cache, or from a SHA256SUMS."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath

from samebits.core.errors import InputError, some_of
from samebits.core.files.documents import read_document
from samebits.core.files.hashing import file_digest, on_all_cores
from samebits.core.files.model_files import MAX_JSON_BYTES, ModelFiles
from samebits.core.verdict import Outcome
from samebits.jobs.verify.outcomes import HASHES, outcome_of

SUMS = "SHA256SUMS"
_GNU_LINE = re.compile(r"\s*\\?(?P<digest>[0-9a-fA-F]{64})[ \t]+\*?(?P<name>.*\S)\s*")
_BSD_LINE = re.compile(r"\s*\\?SHA2?-?256 ?\((?P<name>.+)\) ?= ?(?P<digest>[0-9a-fA-F]{64})\s*")


def known_digests(files: ModelFiles) -> dict[str, set[str]]:
    """Returns what each file's SHA-256 should be, by its path within the folder."""
    shards, known = _shards(files), defaultdict(set)
    if (files.folder / SUMS).is_file():
        for name, digest in _listed(files.folder, shards):
            known[name].add(digest)
    for name in shards:
        if cached := _digest_in_cache(files.folder / name):
            known[name].add(cached)
    # Only weights and settings are downloaded, and a copy often leaves out the rest.
    needed = re.compile(r"(?!consolidated)[^/]*\.safetensors|[^/]*config\.json")
    return {name: known[name] for name in sorted(known) if (files.folder / name).is_file() or needed.fullmatch(name)}


def hash_outcomes(files: ModelFiles, known: dict[str, set[str]]) -> Iterator[Outcome]:
    def check(name: str) -> Outcome:
        if not (files.folder / name).is_file():
            return outcome_of(HASHES, name, f"{SUMS} lists it, and the folder lacks it")
        wrong = sorted(known[name] - {digest := file_digest(files.folder / name)})
        return outcome_of(HASHES, name, f"its SHA-256 is {digest}, not {wrong[0]}" if wrong else None)

    yield from on_all_cores(check, known)
    if (files.folder / SUMS).is_file():
        for name in sorted(_shards(files) - known.keys()):
            yield outcome_of(HASHES, name, None, f"its SHA-256 is not known: no line of {SUMS} lists it")


def describe_scope(files: ModelFiles, known: dict[str, set[str]]) -> str:
    """Returns what is checked without a source, which depends on how many shards have a hash."""
    shards = _shards(files)
    if not (hashed := len(shards & known.keys())):
        return "structure and finite scales (it has no hashes)"
    some = f" of {hashed} of {len(shards)} shards" if hashed < len(shards) else ""
    return f"structure, hashes{some} and finite scales"


def _shards(files: ModelFiles) -> set[str]:
    return {path.name for path in {tensor.path for tensor in files.tensors.values()}}


def _digest_in_cache(path: Path) -> str | None:
    """Returns the SHA-256 by which the hub's cache names a large file.

    That blob may link on to `blobs/XX/HASH`, where XX begins HASH. That name is a Xet hash, and no SHA-256.
    """
    while path.is_symlink():
        path = path.parent / path.readlink()
        if re.fullmatch("[0-9a-f]{64}", path.name) and path.parent.name != path.name[:2]:
            return path.name
    return None


def _listed(folder: Path, shards: Collection[str]) -> Iterator[tuple[str, str]]:
    """Yields the names and digests in a SHA256SUMS that are meant for this folder, from wherever it was written."""
    text = read_document(folder / SUMS, MAX_JSON_BYTES).decode("utf-8-sig", errors="surrogateescape")
    lines = [found for line in text.splitlines() if (found := _GNU_LINE.fullmatch(line) or _BSD_LINE.fullmatch(line))]
    if not lines:
        raise InputError(f"{folder / SUMS} has no line as `sha256sum` writes them, in UTF-8")
    entries = [(PurePosixPath(line["name"].replace("\\", "/")), line["digest"].lower()) for line in lines]

    # The folder may have been moved or renamed since, so it is recognized by the weights that it holds.
    holders = {path.parent for path, _ in entries if path.name in shards}
    own_names = {"", folder.absolute().name, folder.resolve().name}
    roots = {place for place in holders if place.name in own_names}
    roots = roots or {place for place in holders if all(other.is_relative_to(place) for other in holders)}
    if holders and not roots:
        places = some_of(sorted(place.name for place in holders))
        raise InputError(f"{folder / SUMS} lists weights in {places}, and this folder has none of those names")
    for path, digest in entries:
        for root in [root for root in (*roots, PurePosixPath()) if path.is_relative_to(root)]:
            if ".." not in (inner := path.relative_to(root)).parts and not inner.is_absolute() and inner.name != SUMS:
                yield str(inner), digest
