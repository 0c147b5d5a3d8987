"""Small subjects for the tests of the harness."""

import torch

import samebits
from samebits import Subject


def floats(rows, generator):
    return (torch.randn(rows, 24, generator=generator),)


def subject(function, inputs=floats, **options):
    unchecked = not options.keys() & {"reference", "formula"}
    return Subject(lambda device: function, inputs, **{"max_rows": 33, "behaviour_only": unchecked} | options)


def judged(function, inputs=floats, case=None, **options):
    return samebits.check(subject(function, inputs, **options), "cpu", case=case)


def statuses(result):
    """The checks that did not pass, less those that only follow another."""
    return {outcome.name: outcome.status for outcome in result.notable}
