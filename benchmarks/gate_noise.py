"""How often the gate errs on this CPU: unchanged runs, and runs in which one benchmark is slowed by 10%."""

import os
import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

from samebits.core import paths
from samebits.jobs.bench import gate
from samebits.jobs.bench.baselines import Baseline
from samebits.jobs.bench.job import measure

SUBJECTS = """
import dataclasses, os, runpy, time
globals().update(runpy.run_path({shipped!r}))

def slowed(function):
    def call(*inputs):
        start = time.perf_counter()
        output = function(*inputs)
        end = start + 1.1 * (time.perf_counter() - start)
        while time.perf_counter() < end:
            pass
        return output
    return call

if name := os.environ["SLOWED"]:
    subject = globals()[name].subject
    slow = dataclasses.replace(subject, build=lambda device, build=subject.build: slowed(build(device)))
    globals()[name] = dataclasses.replace(globals()[name], subject=slow)
    del subject, slow
"""


def main(runs: int) -> None:
    with tempfile.NamedTemporaryFile(suffix=".py") as file:
        Path(file.name).write_text(SUBJECTS.format(shipped=str(paths.FIXTURES / "benchmarks.py")))

        def run(slowed: str = ""):
            os.environ["SLOWED"] = slowed
            return measure(file.name, "cpu", 600, lambda done, total: None)

        entries = gate.entries_of(gate.pooled([run() for _ in range(7)]))
        baseline, tallies = Baseline(model="", libraries={}, entries=entries), (Counter(), Counter())
        names = [name.partition("-")[0] for name in entries]
        for number in range(runs):
            for tally, slowed in zip(tallies, ("", names[number % len(names)]), strict=True):
                result = gate.gated(partial(run, slowed), baseline)
                tally[str(result.verdict)] += 1
                changes = [
                    "{lowest:.3f} to {highest:.3f} of {processes};".format(**o.facts["timing"]) for o in result.outcomes
                ]
                print(f"{slowed or 'unchanged':20} {result.verdict:10}", *changes, flush=True)
        print(f"{baseline.entries}\nunchanged: {dict(tallies[0])}\nslowed by 10%: {dict(tallies[1])}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 100)
