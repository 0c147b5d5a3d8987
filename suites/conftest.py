"""Fixtures of the shipped suites."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator, Mapping

import pytest
import torch

from samebits.adapters import LIBRARIES
from samebits.core.bits.digest import tensor_digest
from samebits.core.timing import Measurement
from samebits.core.verdict import Outcome, Result, Status
from samebits.engine.samples import SeededEngine, seeded_engine
from samebits.harness.checks.catalogue import Check
from samebits.harness.judge import Judge
from samebits.jobs.suites.frozen import read_frozen, require_frozen
from samebits.jobs.suites.hooks import pytest_runtest_setup  # noqa: F401

# About how many seconds a batch takes from cold, by a part of its tests' ids. It decides only their order.
SLOW_BATCHES = {
    "triton_attention": 150,
    "test_vllm_served.py": 100,
    "test_vllm_parts.py": 15,
    "test_vllm_": 60,
    "fused_on_gpu": 50,
    "test_fp8_casts.py": 30,
    "-library-": 20,
    "test_subjects.py": 5,
    "test_planted_faults.py": 5,
    "test_": 10,
}


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "spread(*key): may run beside the rest of its file; tests with one key stay together"
    )
    config.addinivalue_line("markers", "slow(seconds): its batch takes about this long from cold, so it starts early")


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


@pytest.fixture
def passes(record: Callable[..., None]) -> Callable[..., None]:
    """passes(judge, check) ends a test as that check of a subject ends."""

    def run(judge: Judge, check: Check) -> None:
        outcome = judge.outcome_of(check)
        record(**outcome.facts)
        if (assignment := judge.assignment).file in LIBRARIES:
            record(kernel=f"{assignment.file}:{assignment.name} on {assignment.device}")
        if outcome.status is Status.KNOWN_FAILURE:
            pytest.xfail(outcome.message)
        if outcome.status is Status.NOT_RUN:
            pytest.skip(outcome.message)
        if outcome.status is not Status.PASS:
            pytest.fail(str(outcome), pytrace=False)

    return run


@pytest.fixture(scope="session")
def start_engine(tmp_path_factory: pytest.TempPathFactory) -> Callable[..., Iterator[SeededEngine]]:
    """`yield from start_engine(model_type)` in a fixture. vLLM runs on the GPU if this process has one."""

    def start(model_type: str, **options: object) -> Iterator[SeededEngine]:
        device = "cuda" if torch.cuda.is_available() else "cpu"
        with seeded_engine(model_type, tmp_path_factory.mktemp("engine") / model_type, device, **options) as engine:
            yield engine

    return start


@pytest.fixture
def agrees(record: Callable[..., None]) -> Callable[..., None]:
    """agrees(engine, outcomes) demands that every layer passed, and puts the table in the receipt."""

    def hold(engine: SeededEngine, outcomes: list[Outcome]) -> None:
        layers = {outcome.name: outcome.facts["sites"] for outcome in outcomes if "sites" in outcome.facts}
        record(
            engine=engine.facts,
            parity={"sides": outcomes[0].group, "unit": outcomes[0].facts["unit"], "layers": layers},
        )
        result = Result("parity", outcomes[0].group, outcomes)
        record(**next(({"picture": one.facts["picture"]} for one in outcomes if "picture" in one.facts), {}))
        if not result:
            (pytest.fail if result.failures else pytest.skip)(repr(result))

    return hold


class _MeasuredTime:
    """A clock that advances by what the measurements report, so that pytest-benchmark records the GPU's time."""

    now = 0.0

    @classmethod
    def read(cls) -> float:
        return cls.now


@pytest.hookimpl(tryfirst=True)
def pytest_itemcollected(item: pytest.Item) -> None:
    if "in_rounds" in getattr(item, "fixturenames", ()):
        item.add_marker(pytest.mark.benchmark(timer=_MeasuredTime.read))
    if not item.get_closest_marker("slow"):
        item.add_marker(pytest.mark.slow(next((time for part, time in SLOW_BATCHES.items() if part in item.nodeid), 0)))


@pytest.fixture
def in_rounds(benchmark) -> Callable[[Measurement, int], None]:
    """in_rounds(measure, count) hands pytest-benchmark the seconds that each round reports."""

    def one_round(measure: Measurement) -> None:
        seconds = measure()
        _MeasuredTime.now += seconds

    return lambda measure, count: benchmark.pedantic(one_round, (measure,), rounds=count)


@pytest.fixture
def race(
    benchmark, in_rounds: Callable[[Measurement, int], None], record: Callable[..., None]
) -> Iterator[Callable[..., None]]:
    """race(topic, ours, peers) times samebits and its peers in alternate rounds. Speed never fails a check."""

    def run(topic: str, ours: Measurement, peers: Mapping[str, Measurement], rounds: int = 9) -> None:
        contenders = {"samebits": ours, **peers}
        times: dict[str, list[float]] = {name: [] for name in contenders}

        def one_round() -> float:
            for name, measure in contenders.items():
                times[name].append(measure())
            return times["samebits"][-1]

        ours()  # compiles its kernels
        benchmark.group = topic
        in_rounds(one_round, rounds)
        medians = {name: statistics.median(seconds) for name, seconds in times.items()}
        speed = {"topic": topic, "seconds": medians.pop("samebits"), "peer_seconds": medians}
        benchmark.extra_info.update(speed)
        record(speed=speed)

    yield run
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
