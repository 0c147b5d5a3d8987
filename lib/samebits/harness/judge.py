"""Runs the checks on one subject, in this process, and decides what each event means for the verdict."""

from __future__ import annotations

import shlex
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch

from samebits.core.bits.difference import picture_facts
from samebits.core.verdict import Outcome, Status
from samebits.harness import blame
from samebits.harness.answers.formula import UNINFORMATIVE
from samebits.harness.checks.answers import RIGHT_ANSWERS
from samebits.harness.checks.catalogue import BOUNDS, CHECKS, REPEATABLE, Check
from samebits.harness.checks.history import BUILDS_DIFFER
from samebits.harness.evidence import why_outputs_show_nothing
from samebits.harness.fences import FencedAllocations, Fences
from samebits.harness.findings import Findings, summary_of
from samebits.harness.known_failures import POISONED, KnownFailure, concerns, covers, entries_of
from samebits.harness.rig import Rig
from samebits.harness.scenario import Purpose, Scenario
from samebits.harness.subject import Subject
from samebits.harness.user_scenario import scenarios_of
from samebits.harness.values import CannotTest, Fault, LeftOut, SubjectError, WrongAnswer


@dataclass(frozen=True)
class Assignment:
    """Which subject to judge, and how. `case` narrows it to a check, a scenario or one case."""

    name: str
    file: str | None  # or the name of a library with adapters
    device: str
    seed: int = 0
    case: str | None = None
    # For a process that may be lost: the keys of known_failures whose crash has been seen, each with its report.
    # With None, the cases of every known crash are left out, since they would end the caller's process.
    crashes_seen: dict[str, str] | None = field(default=None, hash=False, compare=False)
    checks_done: tuple[str, ...] = field(default=(), hash=False, compare=False)

    def rerun(self, case: str) -> str:
        if self.file is None:
            return f"samebits.check(subject, device={self.device!r}, seed={self.seed}, case={case!r})"
        options = ["--device", self.device, "--seed", str(self.seed), "--case", case]
        return shlex.join(["samebits", "check", f"{self.file}:{self.name}", *options])

    def selects(self, case: str) -> bool:
        """Returns whether the case, or something below it, was asked for."""
        return self.case is None or f"{case}/".startswith(f"{self.case}/") or self.case.startswith(f"{case}/")


@dataclass
class Judge:
    subject: Subject
    assignment: Assignment
    on_case: Callable[[str], None] = lambda case: None
    on_call: Callable[[], None] = lambda: None
    on_oracle: Callable[[bool], None] = lambda running: None
    context_poisoned: bool = field(default=False, init=False)
    _findings: dict[str, Findings] = field(default_factory=dict, init=False)
    _statuses: dict[str, Status] = field(default_factory=dict, init=False)
    _causes: dict[str, str] = field(default_factory=dict, init=False)  # each cause seen, and the check that reported it
    _conventions: dict[str, list[str]] = field(default_factory=dict, init=False)
    _excused: dict[str, dict[str, list[str]]] = field(default_factory=dict, init=False)  # reports, by check and key
    _overruns: bool = field(default=False, init=False)

    @property
    def checks(self) -> list[Check]:
        assignment = self.assignment
        in_scope = [check for check in CHECKS if assignment.device != "cpu" or not check.needs_gpu]
        chosen = [check for check in in_scope if check.applies_to(self.subject) and assignment.selects(check.name)]
        return [check for check in chosen if check.name not in assignment.checks_done]

    @cached_property
    def known_failures(self) -> dict[str, KnownFailure]:
        return entries_of(self.subject.known_failures)

    def outcomes(self) -> Iterator[Outcome]:
        yield from self.misplaced_known_failures()
        for check in self.checks:
            yield self.outcome_of(check)

    def misplaced_known_failures(self) -> Iterator[Outcome]:
        applying = [check.name for check in CHECKS if check.applies_to(self.subject)]
        misplaced = [repr(key) for key in self.known_failures if not any(concerns(key, name) for name in applying)]
        if misplaced and "known-failures" not in self.assignment.checks_done:
            message = f"{', '.join(misplaced)} is not among this subject's checks: {', '.join(applying)}"
            yield Outcome(self.assignment.name, "known-failures", Status.FAIL, message)

    def digests(self) -> dict[str, object]:
        """Returns the receipt's `cases` for this subject, or the reason why they could not be compared."""
        if self._statuses.get(REPEATABLE.name, Status.PASS) is not Status.PASS:
            return {"no_digests": "it was not shown to be repeatable"}
        if any(findings.counts[BUILDS_DIFFER] for findings in self._findings.values()):
            return {"no_digests": "two builds of it give different outputs"}
        return {
            "cases": {case: pair for findings in self._findings.values() for case, pair in findings.digests.items()}
        }

    def outcome_of(self, check: Check) -> Outcome:
        if self.context_poisoned:
            return Outcome(
                self.assignment.name,
                check.name,
                Status.NOT_RUN,
                "the CUDA context was poisoned before it",
                facts={"follows": self._causes[POISONED]},
            )
        started, device = time.monotonic(), torch.device(self.assignment.device)
        findings = self._findings[check.name] = Findings(check.name, conventions=self._conventions)
        self._excused[check.name] = {}
        with torch.no_grad(), torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            try:
                outcome = self._first_failure(check, findings) or self._without_failure(check, findings)
            except KeyboardInterrupt:
                raise
            except BaseException as error:
                outcome = self._after_an_error(check, findings.case, error)
        outcome.seconds, outcome.facts = time.monotonic() - started, outcome.facts | findings.as_facts()
        self._statuses[check.name] = outcome.status
        return outcome

    def _rig(self, check: Check, scenario: Scenario, is_first: bool, findings: Findings) -> Rig:
        # Wrong values are one failure. Later checks keep to their own matter, unless they are listed as failing too.
        is_reported = "values" in self._causes or any(concerns(key, "reference") for key in self.known_failures)
        holds = not is_reported or check.name in self.known_failures
        device = torch.device(self.assignment.device)
        return Rig(self.subject, scenario, device, is_first, findings, holds, self.on_call, self.on_oracle)

    def _scenarios(self, purpose: Purpose) -> Iterator[Scenario]:
        return scenarios_of(self.subject, purpose, self.assignment.seed, torch.device(self.assignment.device))

    def _first_failure(self, check: Check, findings: Findings) -> Outcome | None:
        """Runs the check's cases until one gives wrong bytes that no known failure excuses."""
        for number, scenario in enumerate(self._scenarios(check.purpose)):
            prefix = "/".join(filter(None, [check.name, scenario.name]))
            if not self._begin(check, findings, prefix):
                continue
            rig = self._rig(check, scenario, number == 0, findings)
            if scenario.may_refuse and not rig.accepted(scenario.draw(2).inputs):
                continue
            for name, trial in check.trials(rig):
                if self._begin(check, findings, f"{prefix}/{name}") and (
                    fault := self._attempt(check, findings, trial)
                ):
                    return self._after_a_fault(check, rig, prefix, name, fault)
                findings.case = prefix
        return None

    def _begin(self, check: Check, findings: Findings, case: str) -> bool:
        """Returns whether the case is to run. One that is known to crash the process is counted instead."""
        if not self.assignment.selects(case):
            return False
        seen = self.assignment.crashes_seen
        for key, known in self.known_failures.items():
            if known.crash and covers(key, case) and (seen is None or key in seen):
                report = seen[key] if seen else f"{case} was left out, since its crash would end this process"
                self._excused[check.name].setdefault(key, []).append(report)
                return False
        findings.case = case
        self.on_case(case)
        return True

    def _attempt(self, check: Check, findings: Findings, trial: Callable[[], None]) -> Fault | None:
        try:
            with FencedAllocations(Fences(0)) if self._overruns else nullcontext():
                trial()
        except (Fault, SubjectError) as event:
            error = event.__cause__ if isinstance(event, SubjectError) else None
            self._overruns |= check is BOUNDS and error is None
            keys = [
                key for key, known in self.known_failures.items() if covers(key, findings.case) and known.excuses(error)
            ]
            if error is not None and (not keys or not blame.context_works(self.assignment.device)):
                raise
            if not keys and isinstance(event, Fault):
                return event
            for key in keys:
                self._excused[check.name].setdefault(key, []).append(
                    f"{findings.case}: {summary_of(error) if error else event}"
                )
        except LeftOut as reason:
            findings.counts[f"left out: {reason}"] += 1
        else:
            findings.counts["cases"] += 1
        return None

    def _after_a_fault(self, check: Check, rig: Rig, prefix: str, name: str, fault: Fault) -> Outcome:
        case, assignment = f"{prefix}/{name}", self.assignment
        message, facts = f"smallest failing case found: {case}\n{fault}", {"fault": True, "case": case}
        outcome = Outcome(
            assignment.name,
            check.name,
            Status.FAIL,
            message,
            assignment.rerun(case),
            facts=facts | picture_facts(*fault.args),
        )
        if check.needs_repeatable and self._statuses.get(REPEATABLE.name) is Status.FAIL and not fault.is_a_cause:
            return self._following(check, REPEATABLE.name, "it is not repeatable, so two calls cannot be compared")
        if isinstance(fault, WrongAnswer) and (first := self._causes.setdefault("values", check.name)) != check.name:
            return self._following(check, first, "its values are wrong")
        # If the case passes by itself, the cases before it play a part, and the rerun needs them.
        try:
            with FencedAllocations(Fences(0)) if self._overruns else nullcontext():
                dict(check.trials(replace(rig, findings=Findings())))[name]()
        except Fault:
            return outcome
        except Exception:
            pass
        outcome.message += "\nthat case passes on a fresh build, so the calls before it play a part"
        outcome.rerun = assignment.rerun(check.name if self._conventions else prefix)
        return outcome

    def _after_an_error(self, check: Check, case: str, error: BaseException) -> Outcome:
        name, rerun = self.assignment.name, self.assignment.rerun(case)
        if not blame.context_works(self.assignment.device):
            self.context_poisoned, self._causes[POISONED] = True, check.name
            cause = f"{POISONED}\n{summary_of(error.__cause__ or error)}"
            return Outcome(
                name, check.name, Status.FAIL, f"{case} {cause}", rerun, facts={"case": case, "crash": cause}
            )
        status, cause, details = blame.meaning_of(error)
        key = cause if status is Status.FAIL else cause.partition("\n")[0]
        if (first := self._causes.setdefault(key, check.name)) != check.name:
            return self._following(check, first, "it met the same error" if status is Status.FAIL else key)
        if status is Status.NOT_RUN:
            return Outcome(
                name,
                check.name,
                status,
                "\n".join(filter(None, [cause if case == check.name else f"{case}: {cause}", details])),
            )
        return Outcome(
            name, check.name, status, f"{case} raised an error\n{details}{cause}", rerun, facts={"case": case}
        )

    def _following(self, check: Check, first: str, why: str) -> Outcome:
        """Returns the outcome of a check that was stopped by what `first` has already reported."""
        return Outcome(
            self.assignment.name, check.name, Status.NOT_RUN, f"{why}: see {first}", facts={"follows": first}
        )

    def _without_failure(self, check: Check, findings: Findings) -> Outcome:
        """Returns the outcome of a check that found nothing new, or raises CannotTest if it earned no pass."""
        name, excused, counts = self.assignment.name, self._excused[check.name], findings.counts
        findings.case, is_whole = check.name, self.assignment.case in (None, check.name)
        own_keys = [key for key in self.known_failures if key.partition("/")[0] == check.name]
        if is_whole and (stale := [key for key in own_keys if key not in excused]):
            message = f"nothing failed as it says, so the entry {stale[0]!r} of known_failures is stale"
            return Outcome(name, check.name, Status.FAIL, message, self.assignment.rerun(check.name))
        reports = [f"{self.known_failures[key].reason}\n{found[0]}" for key, found in excused.items()]
        counts["cases known to fail"] = sum(map(len, excused.values()))
        if findings.obstacle:
            raise CannotTest(findings.obstacle)
        if not counts["cases"] and not excused:
            raise CannotTest(
                "it refused every input"
                if counts["refused"]
                else f"it has no case {self.assignment.case or ''}".strip()
            )
        if check.purpose is Purpose.ANSWERS and is_whole:
            if not counts[RIGHT_ANSWERS]:
                raise CannotTest(
                    "\n".join(["no answer at all was right, so nothing shows that its values are", *reports])
                )
            if 2 * counts[UNINFORMATIVE] >= counts[RIGHT_ANSWERS]:
                raise CannotTest(
                    "on these inputs its formula is NaN, or so sensitive to rounding that zeros would pass"
                )
        if self._shows_nothing:
            raise CannotTest(f"its outputs show nothing: {self._shows_nothing}")
        return Outcome(name, check.name, Status.KNOWN_FAILURE if excused else Status.PASS, "\n".join(reports))

    @cached_property
    def _shows_nothing(self) -> str | None:
        scenario = next(self._scenarios(Purpose.BEHAVIOUR))
        with FencedAllocations(Fences(0)) if self._overruns else nullcontext():
            return why_outputs_show_nothing(self._rig(BOUNDS, scenario, True, Findings()))
