"""The comparator for safetensors files and folders."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from samebits.core.bits.compare import compare_headers
from samebits.core.bits.difference import Mismatch, picture_facts
from samebits.core.bits.tally import Tally
from samebits.core.errors import InputError, some_of
from samebits.core.files.tensor_files import StoredTensor, read_header, require_regular_file
from samebits.core.files.tensor_folders import TensorFolder
from samebits.core.verdict import Outcome, Status

_Headers = dict[Path, dict[str, StoredTensor]]  # by file, then by name


def diff(actual: Path, expected: Path, progress: Callable[[int, int], None]) -> Iterator[Outcome]:
    """Yields one outcome for each tensor, and one for each lack of shards. `progress` counts bytes."""
    sides = _open(actual), _open(expected)
    shared = _paths_on_both(*sides) if actual.is_dir() and expected.is_dir() else set()
    headers = [_read_headers(side, shared) for side in sides]
    for path, side, own in zip((actual, expected), sides, headers, strict=True):
        lacks = [*side.missing_shards(), *_missing_tensors(side, own)] if path.is_dir() else []
        yield from (Outcome("shards", str(file), Status.NOT_RUN, f"in {path}, {lack}") for file, lack in lacks)

    # Tensors pair by name, so that sharding does not matter; a name that repeats pairs by file as well.
    counts = (Counter(name for tensors in own.values() for name in tensors) for own in headers)
    repeated = {name for count in counts for name, times in count.items() if times > 1}
    left, right = (
        {(f"{file}:" * (name in repeated), name): tensor for file in own for name, tensor in own[file].items()}
        for own in headers
    )
    done, total = 0, sum(tensor.nbytes for tensor in left.values())
    for key in sorted(left.keys() | right.keys()):
        lone = f"only in {actual if key in left else expected}"
        problem = _mismatch(left[key], right[key]) if key in left and key in right else lone
        done += left[key].nbytes if key in left else 0
        progress(done, total)
        status = Status.FAIL if problem else Status.PASS
        yield Outcome("tensor", "".join(key), status, str(problem or ""), facts=picture_facts(problem))


def _open(path: Path) -> TensorFolder:
    if not os.path.lexists(path):
        raise InputError(f"{path} does not exist")
    return (
        TensorFolder.of(path) if path.is_dir() else TensorFolder(path.parent, [Path(require_regular_file(path).name)])
    )


def _paths_on_both(one: TensorFolder, other: TensorFolder) -> set[Path]:
    """Returns the paths to compare even where links lead to them: `latest` counts if the other side has one too."""
    paths = {*one.files, *other.files}
    for side, opposite in ((one, other), (other, one)):
        for alias, target in side.aliases.items():
            if opposite.aliases.get(alias) != target and (opposite.root / alias).exists():
                paths.update(side.files_through(alias))
    return {path for path in paths if (one.root / path).is_file() and (other.root / path).is_file()}


def _read_headers(side: TensorFolder, shared: set[Path]) -> _Headers:
    """Reads the files at the shared paths, and those that none of these paths leads to."""
    reached, headers = {os.path.realpath(side.root / path) for path in shared}, {}
    for path in sorted(shared | {file for file in side.files if os.path.realpath(side.root / file) not in reached}):
        with (side.root / path).open("rb") as file:
            headers[path] = read_header(side.root / path, file)
    return headers


def _missing_tensors(side: TensorFolder, headers: _Headers) -> Iterator[tuple[Path, str]]:
    """Yields each index that lists a tensor which its shard does not hold."""
    for index, file_of in side.indexes.items():
        shards = {name: side.aliases.get(index.parent / name, index.parent / name) for name in set(file_of.values())}
        if absent := [name for name, file in file_of.items() if name not in headers.get(shards[file], [name])]:
            yield index, f"it lists {some_of(absent)}, in a shard that lacks it"


def _mismatch(actual: StoredTensor, expected: StoredTensor) -> Mismatch | None:
    if mismatch := compare_headers(actual.dtype, actual.shape, expected.dtype, expected.shape):
        return mismatch
    tally, start = Tally(actual.dtype, actual.shape), 0
    for left, right in zip(actual.pieces(), expected.pieces(), strict=True):
        tally.add(start, left, right)
        start += len(left)
    return tally.difference()
