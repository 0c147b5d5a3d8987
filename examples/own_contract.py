"""A contract of one's own: the mean of some rows of a table, as in an embedding bag.

samebits check examples/own_contract.py
"""

import torch

from samebits import Axis, Case, Contract, Recipe, answers


def small_integers(problem, rows, bits):
    """Every partial sum is exact in float32, so the only freedom is how the kernel divides."""
    table = bits.integers(-8, 8, (problem.table, problem.width)).to(problem.dtype)
    ids = bits.integers(0, problem.table - 1, (rows, problem.bag))
    mean = table.double()[ids].mean(dim=1)
    return Case((table, ids), answers.CorrectlyRounded(mean, dtype=problem.dtype, hair=2**-22, any_zero_sign=True))


def any_values(problem, rows, bits):
    """Here correct kernels differ, so they need only be near the formula."""
    table = bits.uniform((problem.table, problem.width), problem.dtype)
    ids = bits.integers(0, problem.table - 1, (rows, problem.bag))
    return Case((table, ids), answers.Formula(lambda table, ids: table[ids].mean(dim=1)))


mean_of_rows = Contract(
    "mean_of_rows",
    arguments=["table", "ids"],
    recipes=[Recipe("integers", small_integers), Recipe("random", any_values, at_every_size=False)],
    axes={"width": Axis(usual=32, largest=4097), "bag": Axis(usual=8, largest=1025)},
    variants=[{"dtype": torch.bfloat16, "table": 50}],
)


def my_kernel(table, ids):
    return (table[ids].float().sum(dim=1) / ids.shape[1]).to(table.dtype)


bag = mean_of_rows(my_kernel, max_rows=513)
