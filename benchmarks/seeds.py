"""Runs every planted fault and every sound subject under many seeds. Exits with 1 on a miss or a false accusation."""

import argparse
import sys

from samebits.core.verdict import Status
from samebits.harness.judge import Judge
from samebits.jobs.suites.shipped import controls, is_caught, sound_subjects


def sweep(device: str, seed: int, topics: list[str] | None) -> int:
    def wanted(topic: str) -> bool:
        return topics is None or topic in topics

    faults = [fault for fault in controls() if wanted(fault.topic) and (device != "cpu" or not fault.needs_gpu)]
    judges = [judge for topic, judge in sound_subjects(device, seed) if wanted(topic)]
    planted = [
        outcome for fault in faults for outcome in Judge(fault.subject, fault.assignment(device, seed)).outcomes()
    ]
    missed = [outcome for outcome in planted if not is_caught(outcome)]
    accused = [outcome for judge in judges for outcome in judge.outcomes() if outcome.status is not Status.PASS]
    print(
        f"seed {seed}: {len(planted) - len(missed)} of {len(faults)} faults caught, "
        f"{len({outcome.group for outcome in accused})} of {len(judges)} sound subjects accused",
        *missed, *accused, sep="\n", flush=True,
    )  # fmt: skip
    return len(missed) + len(accused)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(20))
    parser.add_argument("--topics", nargs="+", help="names of files in fixtures/faults and fixtures/subjects")
    options = parser.parse_args()
    sys.exit(sum(sweep(options.device, seed, options.topics) for seed in options.seeds) > 0)
