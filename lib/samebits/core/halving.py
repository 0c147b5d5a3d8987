"""Finds the settings that a failure needs, by switching them off by halves."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

Setting = TypeVar("Setting")


def needed_for(fails: Callable[[list[Setting]], bool], settings: Sequence[Setting]) -> list[Setting]:
    """Returns settings that fail together, and not with one of them off. It prefers those that are listed early.

    `fails` takes the settings that are on, and all of `settings` are known to fail. This is Junker's QuickXplain.
    """

    def among(suspects: Sequence[Setting], on: list[Setting]) -> list[Setting]:
        """`on` passes, and fails once all the suspects are added."""
        if len(suspects) == 1:
            return list(suspects)
        first, second = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
        if fails([*on, *first]):
            return among(first, on)
        later = among(second, [*on, *first])
        return later if fails([*on, *later]) else [*among(first, [*on, *later]), *later]

    return [] if not settings or fails([]) else among(settings, [])
