"""Decides whose fault an exception is. Only one that the subject's own code raised can make it fail."""

from __future__ import annotations

import traceback
from pathlib import Path

import torch

from samebits.core.errors import shortage
from samebits.core.machine import vllm_interface
from samebits.core.verdict import Status
from samebits.harness.findings import summary_of
from samebits.harness.values import CannotTest, SubjectError

_FRAMES_SHOWN = 4
_LACKS_A_TOOL = ("InvalidCxxCompiler", "Failed to find C compiler")


def meaning_of(error: BaseException) -> tuple[Status, str, str]:
    """Returns the status that an error earns, its cause in words, and the frames that are not samebits' own."""
    is_the_subjects = isinstance(error, SubjectError)
    error = error.__cause__ or error if is_the_subjects else error
    if obstacle := str(error) if isinstance(error, CannotTest) else shortage(error):
        return Status.NOT_RUN, obstacle, ""
    frames, summary = traceback.extract_tb(error.__traceback__), summary_of(error)
    theirs = [frame for frame in frames if not _is_the_harness(frame.filename)]
    shown = "".join(traceback.format_list((theirs or frames)[-_FRAMES_SHOWN:]))
    if not is_the_subjects:
        return Status.NOT_RUN, f"samebits, or the code that makes the inputs, raised {summary}", shown.rstrip()
    if vllm_interface.came_through_a_call_to_vllm(error) and (moved := vllm_interface.why_moved(error)):
        return Status.NOT_RUN, moved, shown.rstrip()
    if isinstance(error, ImportError) or any(words in summary for words in _LACKS_A_TOOL):
        return Status.NOT_RUN, f"it needs something that this machine lacks: {summary}", shown.rstrip()
    return Status.FAIL, summary, shown


def _is_the_harness(file: str) -> bool:
    return Path(file).is_relative_to(Path(__file__).parent) or file.endswith("contextlib.py")


def context_works(device: str) -> bool:
    """Returns False once an error has poisoned the device's CUDA context."""
    if device == "cpu":
        return True
    try:
        torch.cuda.synchronize(device)
        return bool(torch.ones(1, device=device))
    except RuntimeError as error:
        return shortage(error) is not None
