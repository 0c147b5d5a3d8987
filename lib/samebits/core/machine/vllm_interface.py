"""Tells an interface of vLLM that has moved from a fault in vLLM. samebits calls much that is not public there."""

from __future__ import annotations

import traceback
from pathlib import Path

from samebits.core import paths
from samebits.core.machine.vllm_setup import WORKING_RELEASE, installed_version

_CALLERS = (paths.PACKAGE / "engine", paths.PACKAGE / "adapters/vllm", paths.FIXTURES / "engine")
_PASSED_THROUGH = ("<frozen importlib._bootstrap>", "mock.py", "contextlib.py", "_ops.py")
# How Python, torch's operators and Triton say that a call does not fit its signature.
_WRONG_CALL = (
    "unexpected keyword argument", "required positional argument", "required keyword-only argument",
    "positional argument but", "positional arguments but", "multiple values for argument",
    "argument(s) but received", "is missing value for argument", "was specified but unrecognised",
)  # fmt: skip
_FAULTS_OF_A_KERNEL = ("illegal memory access", "illegal instruction", "misaligned address", "device-side assert")


def came_through_a_call_to_vllm(error: BaseException) -> bool:
    return any(map(_calls_vllm, _files(error)))


def why_moved(error: BaseException) -> str | None:
    """Returns the reason for `not-run`, if this error from a part of vLLM may mean that its interface has moved.

    In the release that samebits was written for, that is a name or a signature that samebits did not find. In another,
    a changed argument can raise anything, so only a wrong value or a kernel's crash counts against vLLM.
    """
    files = [file for file in _files(error) if file.name not in _PASSED_THROUGH]
    version, text = installed_version(), str(error)
    if version is None or not files or not isinstance(error, Exception):
        return None
    if version.split(".")[:2] == WORKING_RELEASE.split("."):
        is_missing = isinstance(error, ImportError | AttributeError) or any(words in text for words in _WRONG_CALL)
        if not (is_missing and _calls_vllm(files[-1])):
            return None
    elif any(words in text for words in _FAULTS_OF_A_KERNEL) or _is_a_verdict(error, files[-1]):
        return None
    cause = f"{type(error).__name__}: {' '.join(text.split())[:300]}"
    return f"this interface of vLLM {version} is not the one that samebits knows from {WORKING_RELEASE}: {cause}"


def _files(error: BaseException) -> list[Path]:
    return [Path(frame.filename).resolve() for frame in traceback.extract_tb(error.__traceback__)]


def _calls_vllm(file: Path) -> bool:
    return any(map(file.is_relative_to, _CALLERS))


def _is_a_verdict(error: BaseException, raised_in: Path) -> bool:
    """Returns whether it is an assertion of samebits' own about a result."""
    is_ours = raised_in.is_relative_to(paths.PACKAGE) or raised_in.is_relative_to(paths.SUITES)
    return isinstance(error, AssertionError) and is_ours
