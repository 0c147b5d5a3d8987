"""Finds the subjects, adapters and benchmarks among a module's names."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from samebits.harness.adapter import Adapter
from samebits.harness.benchmark import Benchmark
from samebits.harness.subject import Subject

Found = Subject | Adapter | Benchmark

_MOST_NESTING = 8


def everything_in(names: Mapping[str, Any]) -> dict[str, Found]:
    """Returns them by name, also from lists, tuples, sets and dicts: `layers[0]`, `norms[rms]`.

    What has a name of its own is not listed again for a container that holds it.
    """
    named = {name: value for name, value in list(names.items()) if not name.startswith("__")}
    seen = {id(value) for value in named.values() if isinstance(value, Found)}

    def inside(path: str, value: Any, depth: int) -> Iterator[tuple[str, Found]]:
        if not isinstance(value, Found | list | tuple | set | frozenset | dict) or (depth and id(value) in seen):
            return
        seen.add(id(value))
        if isinstance(value, Found):
            yield path, value
        elif depth < _MOST_NESTING:
            for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
                if not isinstance(item, str | int | float):
                    yield from inside(f"{path}[{key}]", item, depth + 1)

    found: dict[str, Found] = {}
    for name, value in named.items():
        for path, item in inside(name, value, 0):
            while path in found:  # the keys 1 and "1" print alike
                path += "'"
            found[path] = item
    return found


def subjects_in(names: Mapping[str, Any]) -> dict[str, Subject | Adapter]:
    """Returns what is to be judged. A Benchmark stands for its subject, unless that is listed already."""
    found, subjects = everything_in(names), dict[str, Subject | Adapter]()
    for name, value in found.items():
        if not isinstance(value, Benchmark):
            subjects[name] = value
        elif value.subject not in (*found.values(), *subjects.values()):
            subjects[name] = value.subject
    return subjects


def benchmarks_in(names: Mapping[str, Any], device: str) -> Iterator[tuple[str, Benchmark, int]]:
    """Yields what is to be timed, once for each number of rows: the Benchmarks, and the subjects that none holds."""
    found = everything_in(names)
    held = [value.subject for value in found.values() if isinstance(value, Benchmark)]
    for name, value in found.items():
        if isinstance(value, Adapter) and not value.why_outside_scope(device):
            value = value.subject_on(device)
        benchmark = Benchmark(value) if isinstance(value, Subject) and value not in held else value
        if isinstance(benchmark, Benchmark) and device in benchmark.devices:
            for rows in sorted({min(rows, benchmark.subject.max_rows) for rows in benchmark.rows}):
                yield f"{name}-rows={rows}", benchmark, rows
