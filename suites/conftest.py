"""Fixtures of the shipped suites."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator, Mapping

import pytest
import torch

from samebits.bits.digest import tensor_digest
from samebits.files.frozen import read_frozen, require_frozen
from samebits.suite_hooks import pytest_runtest_setup  # noqa: F401
from samebits.timing import Measurement


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "spread(*key): may run beside other tests; those with one key stay together")


@pytest.fixture(
    scope="session", params=[pytest.param("cpu", marks=pytest.mark.cpu), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def device(request: pytest.FixtureRequest) -> str:
    return request.param


@pytest.fixture
def record(request: pytest.FixtureRequest) -> Callable[..., None]:
    """record(name=value) puts facts beside this check in the receipt."""
    return lambda **facts: request.node.user_properties.extend(facts.items())


@pytest.fixture
def frozen(record: Callable[..., None]) -> Callable[..., None]:
    """frozen(name, *tensors) holds results against their frozen digest. It ends a test named test_frozen_..."""

    def hold(name: str, *tensors: torch.Tensor) -> None:
        digest = tensor_digest(*tensors)
        record(frozen=name, digest=digest)
        require_frozen(name, digest, read_frozen())

    return hold


class _MeasuredTime:
    """A clock that advances by what the measurements report, so that pytest-benchmark records the card's time."""

    now = 0.0

    @classmethod
    def read(cls) -> float:
        return cls.now


@pytest.hookimpl(tryfirst=True)
def pytest_itemcollected(item: pytest.Item) -> None:
    if "race" in getattr(item, "fixturenames", ()):
        item.add_marker(pytest.mark.benchmark(timer=_MeasuredTime.read))


@pytest.fixture
def race(benchmark, record: Callable[..., None]) -> Iterator[Callable[..., None]]:
    """race(topic, ours, peers) times samebits and its peers in alternate rounds. Speed never fails a check."""

    def run(topic: str, ours: Measurement, peers: Mapping[str, Measurement], rounds: int = 9) -> None:
        contenders = {"samebits": ours, **peers}
        times: dict[str, list[float]] = {name: [] for name in contenders}

        def one_round() -> None:
            for name, measure in contenders.items():
                times[name].append(measure())
            _MeasuredTime.now += times["samebits"][-1]

        ours()  # compiles its kernels
        benchmark.group = topic
        benchmark.pedantic(one_round, rounds=rounds)
        medians = {name: statistics.median(seconds) for name, seconds in times.items()}
        speed = {"topic": topic, "seconds": medians.pop("samebits"), "peer_seconds": medians}
        benchmark.extra_info.update(speed)
        record(speed=speed)

    yield run
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
