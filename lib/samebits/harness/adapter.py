"""An adapter: a library's kernel as a subject, with what it requires and what is known to fail in which release."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from importlib import metadata
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement

from samebits.core.errors import InputError
from samebits.harness.known_failures import KnownFailure
from samebits.harness.scenario import Function
from samebits.harness.subject import Subject

_BOTH = ("cpu", "cuda")


@dataclass(frozen=True)
class UpstreamFailure:
    """A known failure that holds only where `releases`, such as `"vllm>=0.26,<0.37"`, is installed.

    `case` is a key of `known_failures`, and `failure` its value.
    """

    case: str
    releases: str
    failure: str | KnownFailure
    _: KW_ONLY
    devices: Collection[str] = _BOTH


@dataclass(frozen=True, eq=False)
class Adapter:
    """Its subject is `contract(kernel, **supports)`. The kernel imports its library only when it is called.

    `requires` are requirements as pip writes them. `obstacle(device)` may give a further reason why the kernel cannot
    run here. `supports_on` adds options for one device.
    """

    contract: Callable[..., Subject]
    kernel: Function
    _: KW_ONLY
    requires: Sequence[str] = ()
    devices: Collection[str] = _BOTH
    obstacle: Callable[[str], str | None] = lambda device: None
    supports: Mapping[str, Any] = field(default_factory=dict)
    supports_on: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    claims: Collection[str] = ()
    known_failures: Sequence[UpstreamFailure] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "requires", [self.requires] if isinstance(self.requires, str) else self.requires)
        try:
            for text in (*self.requires, *(failure.releases for failure in self.known_failures)):
                Requirement(text)
        except (InvalidRequirement, AttributeError, TypeError) as error:
            raise InputError(
                f"an adapter takes requirements such as 'vllm>=0.36', and a list of UpstreamFailure: {error}"
            ) from error

    def why_outside_scope(self, device: str) -> str | None:
        """Returns why the kernel cannot run here, or None if it can."""
        kind = device.partition(":")[0]
        if kind not in self.devices:
            return "it needs a GPU" if kind == "cpu" else "it runs only on the CPU"
        try:
            return next(filter(None, map(_why_unmet, self.requires)), None) or self.obstacle(kind)
        except (ImportError, AttributeError, TypeError):  # the library has changed, and the checks will say how
            return None

    def subject_on(self, device: str) -> Subject:
        kind = device.partition(":")[0]
        known = {
            upstream.case: _with_release(upstream)
            for upstream in self.known_failures
            if kind in upstream.devices and not _why_unmet(upstream.releases)
        }
        options = {**self.supports, **self.supports_on.get(kind, {})}
        return self.contract(self.kernel, claims=self.claims, known_failures=known, **options)


def _installed(name: str) -> str | None:
    return next((package.version for package in metadata.distributions(name=name)), None)


def _why_unmet(text: str) -> str | None:
    requirement = Requirement(text)
    if (version := _installed(requirement.name)) is None:
        return f"{requirement.name} is not installed"
    return (
        None
        if requirement.specifier.contains(version, prereleases=True)
        else f"it needs {text}, and {version} is installed"
    )


def _with_release(upstream: UpstreamFailure) -> KnownFailure:
    failure, name = upstream.failure, Requirement(upstream.releases).name
    known = failure if isinstance(failure, KnownFailure) else KnownFailure(failure)
    return KnownFailure(f"{name} {_installed(name)}: {known.reason}", raises=known.raises, crash=known.crash)
