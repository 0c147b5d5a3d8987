"""The failures that a subject admits to, and which events each of them excuses."""

from __future__ import annotations

import signal
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from fnmatch import fnmatchcase

from samebits.core.errors import InputError

POISONED = "poisoned the CUDA context"
_WORDS_OF_A_CRASH = {"hang": "hung: ", "cuda-error": POISONED} | {
    one.name: f"with {one.name} " for one in signal.Signals
}


@dataclass(frozen=True)
class KnownFailure:
    """A failure with its reason. It excuses wrong bytes, unless it names an exception or a crash in their place.

    `raises` is the exception's class, or its name and a part of its message: `"RuntimeError: must be contiguous"`.
    `crash` is a signal's name such as `"SIGSEGV"`, `"hang"` or `"cuda-error"`.
    """

    reason: str
    _: KW_ONLY
    raises: type[BaseException] | str | None = None
    crash: str | None = None

    def __post_init__(self) -> None:
        if self.crash is not None and (self.crash not in _WORDS_OF_A_CRASH or self.raises is not None):
            raise InputError(
                f"crash must be a signal's name, 'hang' or 'cuda-error', without raises; not {self.crash!r}"
            )
        if not isinstance(self.raises, type | str | None):
            raise InputError(f"raises must be an exception's class or its name, not {self.raises!r}")

    def excuses(self, error: BaseException | None) -> bool:
        """Returns whether this names that very exception or, for None, wrong bytes."""
        if error is None or self.raises is None:
            return error is None and self.raises is None and self.crash is None
        if isinstance(self.raises, type):
            return type(error) is self.raises
        name, _, words = self.raises.partition(":")
        return type(error).__name__ == name.strip().rpartition(".")[2] and words.strip() in str(error)

    def excuses_crash(self, cause: str) -> bool:
        return self.crash is not None and _WORDS_OF_A_CRASH[self.crash] in cause.partition("\n")[0]


KnownFailures = Mapping[str, str | KnownFailure]


def entries_of(known_failures: object) -> dict[str, KnownFailure]:
    """Returns a user's `known_failures` with every plain reason made a KnownFailure."""
    if not isinstance(known_failures, Mapping) or not all(isinstance(key, str) for key in known_failures):
        raise InputError("known_failures must map each check's or case's name to the reason why it fails")
    return {
        key: one if isinstance(one, KnownFailure) else KnownFailure(str(one)) for key, one in known_failures.items()
    }


def covers(pattern: str, case: str) -> bool:
    """Returns whether a key of `known_failures` names this case, or a check or scenario above it."""
    return fnmatchcase(case, pattern) or fnmatchcase(case, f"{pattern}/*")


def concerns(pattern: str, check: str) -> bool:
    """Returns whether a key of `known_failures` can name cases of this check."""
    return pattern.startswith("*") or fnmatchcase(check, pattern.partition("/")[0])
