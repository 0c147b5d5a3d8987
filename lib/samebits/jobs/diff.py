"""The comparator for safetensors files and folders."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from samebits.core.bits.compare import compare_headers
from samebits.core.bits.difference import Mismatch, picture_facts
from samebits.core.bits.tally import Tally
from samebits.core.errors import InputError
from samebits.core.files.tensor_files import StoredTensor, read_header, tensor_files
from samebits.core.verdict import Outcome, Status

_Listing = list[tuple[str, str, StoredTensor]]  # file, tensor name, place


def diff(actual: Path, expected: Path, progress: Callable[[int, int], None]) -> Iterator[Outcome]:
    """Yields one outcome for each tensor. `progress` is told the bytes done and the bytes in all."""
    listings = _list_tensors(actual), _list_tensors(expected)
    # Tensors pair by name, so that sharding does not matter; a name that repeats pairs by file as well.
    repeated = {name for listing in listings for name, n in Counter(name for _, name, _ in listing).items() if n > 1}
    left, right = (
        {f"{file}:{name}" if name in repeated else name: tensor for file, name, tensor in listing}
        for listing in listings
    )
    done, total = 0, sum(tensor.nbytes for tensor in left.values())
    for name in sorted(left.keys() | right.keys()):
        lone = f"only in {actual if name in left else expected}"
        problem = _mismatch(left[name], right[name]) if name in left and name in right else lone
        done += left[name].nbytes if name in left else 0
        progress(done, total)
        yield Outcome(
            "tensor", name, Status.FAIL if problem else Status.PASS, str(problem or ""), facts=picture_facts(problem)
        )


def _list_tensors(path: Path) -> _Listing:
    if not path.exists():
        raise InputError(f"{path} does not exist")
    root, files = (path, tensor_files(path, recursive=True)) if path.is_dir() else (path.parent, [path])
    listing: _Listing = []
    for file in files:
        with file.open("rb") as opened:
            listing += [(str(file.relative_to(root)), *item) for item in read_header(file, opened).items()]
    return listing


def _mismatch(actual: StoredTensor, expected: StoredTensor) -> Mismatch | None:
    if mismatch := compare_headers(actual.dtype, actual.shape, expected.dtype, expected.shape):
        return mismatch
    tally, start = Tally(actual.dtype, actual.shape), 0
    for left, right in zip(actual.pieces(), expected.pieces(), strict=True):
        tally.add(start, left, right)
        start += len(left)
    return tally.difference()
