"""Shares the machine's cores and memory among the scopes, and gives a finished scope's share to the others."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from samebits.core.machine.capacity import processes_that_fit
from samebits.jobs.suites.run import PytestSession

# What a session needs on average. A check that runs out of memory is repeated alone.
_HOST_BYTES, _GPU_BYTES = 3 << 30, 4 << 30
_MOST_SESSIONS = 24  # more would only wait for the longest batch
_SHARES = {"cpu": 1, "gpu": 2, "vllm": 2}


class SessionPool:
    """Decides which scope each pytest session works on. The sessions of a scope claim its batches in one order."""

    def __init__(
        self, scopes: Sequence[str], session_for: Callable[[str], PytestSession], on_gpu: bool, most: int | None = None
    ) -> None:
        self.sessions: dict[str, list[PytestSession]] = {scope: [] for scope in scopes}
        self._session_for = session_for
        fitting = processes_that_fit("cuda" if on_gpu else "cpu", _HOST_BYTES, _GPU_BYTES)
        self.size = min(fitting, most or _MOST_SESSIONS)

    def first_sessions(self) -> list[PytestSession]:
        def share_taken(scope: str) -> float:
            return len(self.sessions[scope]) / _SHARES[scope]

        return [self._new(min(self.sessions, key=share_taken)) for _ in range(self.size)]

    def successor(self) -> PytestSession | None:
        """Returns a session for the scope that is furthest behind, if that is worth the seconds that starting takes."""
        scope = max(self.sessions, key=self._backlog)
        return self._new(scope) if self._backlog(scope) > 1 else None

    def _backlog(self, scope: str) -> float:
        """Returns how many unclaimed batches wait for each running session of the scope."""
        if not (sessions := self.sessions[scope]):
            return float("inf")
        if any(session.ended and session.unclaimed is None for session in sessions):
            return 0  # it found nothing to claim, or it could not start
        unclaimed = min((session.unclaimed for session in sessions if session.unclaimed is not None), default=None)
        running = sum(not session.ended for session in sessions)
        if unclaimed is None:
            return _SHARES[scope]  # its sessions are still importing
        return unclaimed / running if running else unclaimed and float("inf")

    def _new(self, scope: str) -> PytestSession:
        self.sessions[scope].append(session := self._session_for(scope))
        return session
