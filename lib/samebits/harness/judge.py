"""Runs the checks on one subject, in this process."""

from __future__ import annotations

import inspect
import shlex
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from samebits.core.bits.difference import picture_facts
from samebits.core.errors import InputError, shortage
from samebits.core.machine.devices import choose_device
from samebits.core.verdict import Outcome, Result, Status
from samebits.harness.checks.catalogue import BOUNDS, CHECK_NAMES, CHECKS, Check
from samebits.harness.fences import FencedAllocations, Fences
from samebits.harness.rig import Rig
from samebits.harness.subject import Subject, scenarios_of
from samebits.harness.values import CannotTest, Fault

_FRAMES_SHOWN = 4


@dataclass(frozen=True)
class Job:
    """Which subject to judge, and how. `case` narrows it to a check, a scenario or one case."""

    name: str
    file: str | None
    device: str
    seed: int = 0
    case: str | None = None

    def rerun(self, case: str) -> str:
        if self.file is None:
            return f"samebits.check(subject, device={self.device!r}, seed={self.seed}, case={case!r})"
        options = ["--device", self.device, "--seed", str(self.seed), "--case", case]
        return shlex.join(["samebits", "check", f"{self.file}:{self.name}", *options])

    def selects(self, case: str) -> bool:
        """Whether the case, or something below it, was asked for."""
        return self.case is None or f"{case}/".startswith(f"{self.case}/") or self.case.startswith(f"{case}/")


def check(
    subject: Subject, device: str | torch.device | None = None, *, seed: int = 0, case: str | None = None
) -> Result:
    """Judge a subject in this process. The result is true only if its verdict is `pass`."""
    if not isinstance(subject, Subject):
        raise TypeError(f"expected a samebits.Subject, not {type(subject).__name__}")
    choice, (file, name) = choose_device(device), where_defined(subject)
    result = Result("check", scope_of(name, choice.device), gaps=scope_gaps(choice.gap, case))
    if choice.device is not None:
        result.outcomes += Judge(subject, Job(name, file, choice.device, seed, case)).outcomes()
    return result


def scope_of(what: str, device: str | None) -> str:
    return f"{what} on {device or 'cuda'}" + (", which leaves out any graph claim" if device == "cpu" else "")


def scope_gaps(device_gap: str | None, case: str | None) -> list[str]:
    if case is not None and case.partition("/")[0] not in CHECK_NAMES:
        raise InputError(f"case {case!r} starts with no check; there are {', '.join(CHECK_NAMES)}")
    return [gap for gap in (device_gap, case and f"only {case} was asked for") if gap]


def where_defined(subject: Subject) -> tuple[str | None, str]:
    """A calling file that has the subject at module level, and its name there."""
    frame = inspect.currentframe()
    while frame := frame.f_back if frame else None:
        for name, value in frame.f_globals.items():
            if value is subject and Path(frame.f_globals.get("__file__") or "").is_file():
                return frame.f_globals["__file__"], name
    return None, "subject"


@dataclass
class Judge:
    subject: Subject
    job: Job
    on_case: Callable[[str], None] = lambda case: None
    on_call: Callable[[], None] = lambda: None
    context_poisoned: bool = False
    _overruns: bool = False
    _errors: dict[str, str] = field(default_factory=dict)  # each error seen, and the check that first met it

    @property
    def checks(self) -> list[Check]:
        in_scope = [check for check in CHECKS if self.job.device != "cpu" or not check.needs_gpu]
        return [check for check in in_scope if check.applies_to(self.subject) and self.job.selects(check.name)]

    def outcomes(self) -> Iterator[Outcome]:
        yield from self.misplaced_known_failures()
        for check in self.checks:
            yield self.outcome_of(check)

    def misplaced_known_failures(self) -> Iterator[Outcome]:
        applying = [check.name for check in CHECKS if check.applies_to(self.subject)]
        if misplaced := [repr(name) for name in self.subject.known_failures if name not in applying]:
            message = f"{', '.join(misplaced)} is not among this subject's checks: {', '.join(applying)}"
            yield Outcome(self.job.name, "known-failures", Status.FAIL, message)

    def outcome_of(self, check: Check) -> Outcome:
        if self.context_poisoned:
            return Outcome(self.job.name, check.name, Status.NOT_RUN, "the CUDA context was poisoned before it")
        started, device = time.monotonic(), torch.device(self.job.device)
        with torch.no_grad(), torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            outcome = self._run(check, device)
        outcome.seconds = time.monotonic() - started
        self._overruns |= check is BOUNDS and outcome.facts.get("fault", False)

        reason = self.subject.known_failures.get(check.name)
        if check.name in self.subject.known_failures and not self.context_poisoned:
            if outcome.status is Status.FAIL:
                outcome.status, outcome.message = Status.KNOWN_FAILURE, f"{reason}\n{outcome.message}"
            elif outcome.status is Status.PASS and self.job.case in (None, check.name):
                outcome.status, outcome.rerun = Status.FAIL, self.job.rerun(check.name)
                outcome.message = f"it passes, so its entry in known_failures is stale: {reason}"
        return outcome

    def _run(self, check: Check, device: torch.device) -> Outcome:
        notes: Counter[str] = Counter()
        outcome, case = Outcome(self.job.name, check.name, Status.PASS), check.name
        try:
            for number, scenario in enumerate(scenarios_of(self.subject, check.purpose, self.job.seed, device)):
                case = prefix = "/".join(filter(None, [check.name, scenario.name]))
                if not self.job.selects(prefix):
                    continue
                self.on_case(case)
                rig = Rig(self.subject, scenario, device, number == 0, self.on_call, notes)
                if scenario.may_refuse and not rig.accepts(scenario.draw(2).inputs):
                    continue
                for name, probe in check.probes(rig):
                    if self.job.selects(case := f"{prefix}/{name}"):
                        self.on_case(case)
                        self._try(probe)
                        notes["cases"] += 1
                    case = prefix
            if not notes["cases"] and not notes["refused"]:
                raise CannotTest(f"it has no case {self.job.case}")
        except Fault as fault:
            outcome.status, outcome.message = Status.FAIL, f"smallest failing case found: {case}\n{fault}"
            outcome.facts = {"fault": True, "case": case, **picture_facts(*fault.args)}
            outcome.rerun = self.job.rerun(case)
            if not self._fails_alone(check, rig, name):
                outcome.message += "\nthat case passes on a fresh build, so the calls before it play a part"
                outcome.rerun = self.job.rerun(prefix)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            if obstacle := str(error) if isinstance(error, CannotTest) else shortage(error):
                outcome.status, outcome.message = Status.NOT_RUN, f"{case}: {obstacle}"
            else:
                outcome.status, outcome.message = Status.FAIL, self._describe(error, check, case, device)
                outcome.facts, outcome.rerun = {"case": case}, self.job.rerun(case)
        outcome.facts |= +notes
        return outcome

    def _try(self, probe: Callable[[], None]) -> None:
        with FencedAllocations(Fences(0)) if self._overruns else nullcontext():
            probe()

    def _fails_alone(self, check: Check, rig: Rig, name: str) -> bool:
        """If it does not, the cases before it play a part, and the rerun needs them."""
        try:
            self._try(dict(check.probes(replace(rig, notes=Counter())))[name])
        except Exception as error:
            return isinstance(error, Fault)
        return False

    def _describe(self, error: BaseException, check: Check, case: str, device: torch.device) -> str:
        summary = "".join(traceback.format_exception_only(error)).strip()[:2000]
        if device.type == "cuda" and not _context_works(device):
            self.context_poisoned = True
            return f"{case} poisoned the CUDA context\n{summary}"
        if (first := self._errors.setdefault(summary, check.name)) != check.name:
            return f"{case} raised the same error as in {first}"
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not _is_the_judges(frame.filename)]
        return f"{case} raised an error\n{''.join(traceback.format_list(frames[-_FRAMES_SHOWN:]))}{summary}"


def _is_the_judges(file: str) -> bool:
    return Path(file).is_relative_to(Path(__file__).parent) or file.endswith("contextlib.py")


def _context_works(device: torch.device) -> bool:
    try:
        torch.cuda.synchronize(device)
        return bool(torch.ones(1, device=device))
    except RuntimeError:
        return False
