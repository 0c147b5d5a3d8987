"""`samebits.check`, and the words in which any run says what it did with a subject."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from samebits.core.errors import InputError, some_of
from samebits.core.machine.devices import choose_device
from samebits.core.verdict import Outcome, Result, Status
from samebits.harness.checks.catalogue import CHECK_NAMES
from samebits.harness.discovery import subjects_in
from samebits.harness.judge import Assignment, Judge
from samebits.harness.subject import Subject


def check(
    subject: Subject, device: str | torch.device | None = None, *, seed: int = 0, case: str | None = None
) -> Result:
    """Judges a subject in this process. The result is true only if its verdict is `pass`."""
    require_subject(subject)
    choice, (file, name) = choose_device(device), where_defined(subject)
    scope = scope_of(name, choice.device, [name] * subject.behaviour_only)
    result = Result("check", scope, gaps=list(filter(None, [choice.gap, case_gap(case)])))
    if choice.device is not None:
        result.outcomes += Judge(subject, Assignment(name, file, choice.device, seed, case)).outcomes()
        result.notes += what_ran(result.outcomes)
        result.facts["arithmetic"] = {name: found} if (found := arithmetic_of(result.outcomes)) else {}
    return result


def require_subject(subject: object) -> None:
    if not isinstance(subject, Subject):
        raise TypeError(f"expected a samebits.Subject, not {type(subject).__name__}")


def scope_of(what: str, device: str | None, behaviour_only: Sequence[str] = ()) -> str:
    scope = f"{what} on {device or 'cuda'}" + (", which leaves out any graph claim" if device == "cpu" else "")
    return scope + (
        f"; behaviour only: values were not checked for {some_of(behaviour_only)}" if behaviour_only else ""
    )


def case_gap(case: str | None) -> str | None:
    """Returns why a run that was narrowed to `case` cannot pass."""
    if case is not None and case.partition("/")[0] not in CHECK_NAMES:
        raise InputError(f"case {case!r} starts with no check; there are {', '.join(CHECK_NAMES)}")
    return case and f"only {case} was asked for"


def arithmetic_of(outcomes: Sequence[Outcome]) -> dict[str, str]:
    """Returns the conventions that one subject kept, by question. The outcomes are in the order in which they ran."""
    kept = (item for outcome in outcomes for item in outcome.facts.get("conventions", {}).items())
    return {question: " or ".join(names) for question, names in kept}


def what_ran(outcomes: Sequence[Outcome]) -> Iterator[str]:
    """Yields lines on one subject: which checks it passed, what was measured, and which inputs it refused."""
    if passed := [outcome.name for outcome in outcomes if outcome.status is Status.PASS]:
        yield f"passed: {', '.join(passed)}"
    yield from (f"{question}: {answer}" for question, answer in arithmetic_of(outcomes).items())
    for outcome in outcomes:
        if (
            outcome.status is Status.PASS
            and (margin := outcome.facts.get("margin"))
            and outcome.name in ("formula", "reference")
        ):
            share = f"{margin['share_of_limit']:.0%} of the limit for {margin['unit']} arithmetic"
            yield f"formula: the error of its {margin['dtype']} output is at most {share} ({margin['case']})"
        yield from (fact for fact in outcome.facts if fact.startswith("left out: "))
        for refusal in () if "follows" in outcome.facts else outcome.facts.get("refusals", ()):
            others = f" and {refusal['count'] - 1:,} more" * (refusal["count"] > 1)
            yield f"refused, as it may: {refusal['cases'][0]}{others} ({refusal['error']})"


def where_defined(subject: Subject) -> tuple[str | None, str]:
    """Returns a calling file that has the subject at module level, and its name there."""
    frame = inspect.currentframe()
    while frame := frame.f_back if frame else None:
        if Path(frame.f_globals.get("__file__") or "").is_file() and "site-packages" not in frame.f_globals["__file__"]:
            for name, value in subjects_in(frame.f_globals).items():
                if value is subject:
                    return frame.f_globals["__file__"], name
    return None, "subject"
