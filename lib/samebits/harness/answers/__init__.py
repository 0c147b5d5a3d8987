"""The kinds of right answer. Each owns its comparison, so every check and the benchmarks judge outputs alike."""

from samebits.harness.answers.base import Answer, Satisfies, Unchecked
from samebits.harness.answers.distribution import Distribution
from samebits.harness.answers.exact import Between, CorrectlyRounded, Exact, OneOf
from samebits.harness.answers.formula import Formula

__all__ = [
    "Answer",
    "Between",
    "CorrectlyRounded",
    "Distribution",
    "Exact",
    "Formula",
    "OneOf",
    "Satisfies",
    "Unchecked",
]
