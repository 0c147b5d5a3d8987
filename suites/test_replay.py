"""A real frozen population gives the same anchors, the same q and the same scores on every device."""

from dataclasses import replace

import pytest

from samebits import Result
from samebits.core import paths
from samebits.jobs.capture.store import Capture
from samebits.jobs.replay.drafters import load_drafter
from samebits.jobs.replay.freezing import read_frozen
from samebits.jobs.replay.population import Population
from samebits.jobs.replay.run import Replay
from samebits.jobs.replay.scoring import Policy

FOLDER = paths.FIXTURES / "replay"


@pytest.fixture(scope="module")
def frozen_run():
    return read_frozen(FOLDER / "frozen.json")


@pytest.fixture(scope="module")
def replay(device, frozen_run):
    capture, policy = Capture(FOLDER / "capture"), Policy(**frozen_run.identities.policy)
    drafter = load_drafter(f"{FOLDER / 'recorded.py'}:drafter", capture.manifest.target, device, "auto")
    return Replay(capture, Population.of(capture.sequences, None, policy.stride, policy.depth), None, policy, drafter)


def test_the_frozen_population_replays_exactly(replay, device, frozen_run, record):
    result = Result("replay", device)
    now = replay.run(result, device, batch_size=128, against=frozen_run)
    assert result, result
    assert (now.population, now.identities.capture) == (frozen_run.population, frozen_run.identities.capture)
    assert now.q_digest == frozen_run.q_digest
    assert now.scores == frozen_run.scores
    record(
        anchor_digest=now.population.digest,
        digest=now.q_digest,
        scores={key: now.scores[key] for key in ("overall", "by_position")},
    )


@pytest.mark.parametrize(
    "change",
    [lambda at: at[:3] + at[4:], lambda at: [*at[:3], at[4], *at[4:]], lambda at: [*at[:3], at[4], at[3], *at[5:]]],
    ids=["dropped", "moved", "swapped"],
)
def test_one_changed_anchor_fails(replay, device, frozen_run, change):
    *others, last = replay.population.requests
    changed = replace(replay.population, requests=(*others, replace(last, anchors=change(list(last.anchors)))))
    result = Result("replay", device)
    replace(replay, population=changed).run(result, device, batch_size=128, limit=1, against=frozen_run)
    assert [failure.name for failure in result.failures] == ["the population is the frozen one"]
