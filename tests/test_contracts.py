"""The contracts' own answers, held against oracles, and their options."""

import ml_dtypes
import numpy as np
import pytest
import torch

import oracles
import samebits
from samebits import Fp8Table, InputError, assert_same_bits, contracts, ngram_ids
from samebits.contracts._fp8_lookup import scaled_codes
from samebits.harness.scenario import Purpose
from samebits.harness.user_scenario import scenarios_of

CPU = torch.device("cpu")


def dense(codes, scales, group_size):
    return codes * scales.repeat_interleave(group_size, dim=1)[:, : codes.shape[1]]


def test_sizes_keep_to_what_the_kernel_supports_and_cover_every_code():
    subject = contracts.int4_linear(lambda *weight: lambda: weight, (64,), (torch.float16,), (16, 128), max_rows=20)
    for purpose in Purpose:
        for scenario in scenarios_of(subject, purpose, 0, CPU):
            codes, scales, group_size = scenario.build(CPU, lambda tensor: tensor)()
            assert (codes.shape[0] % 16, codes.shape[1] % 128, group_size, scales.dtype) == (0, 0, 64, torch.float16)
            assert scenario.max_rows <= 20
            assert scales.min() < 0 < scales.max()
            assert scenario.name.endswith(("mantissa", "ties")) or codes[:2].unique().tolist() == list(range(-8, 8))


def test_rounded_partial_sums_need_to_be_stated():
    def prepare(*weight):
        parts = dense(*weight).float().chunk(3, dim=1)
        return lambda x: sum((a @ b.T).bfloat16() for a, b in zip(x.float().chunk(3, dim=1), parts, strict=True))

    (failure,) = samebits.check(contracts.int4_linear(prepare), "cpu", case="reference").failures
    assert 'accumulate="bf16"' in failure.message
    admitted = contracts.int4_linear(
        prepare, (32,), accumulate="bf16", sizes={"N": 64, "K": (2, 300, 4097)}, max_rows=17
    )
    assert samebits.check(admitted, "cpu", case="reference").checks["reference"].status == "pass"


def test_summing_in_float64_is_batch_invariant():
    def prepare(*weight):
        wide = dense(*weight).double()
        return lambda x: (x.double() @ wide.T).bfloat16()

    subject = contracts.int4_linear(prepare, claims={"batch-invariant"})
    assert samebits.check(subject, "cpu", case="batch-invariant").checks["batch-invariant"].status == "pass"


@pytest.mark.parametrize("scale", [0.0123, 37.3, 2.9e-7])
def test_the_fp8_answers_are_those_of_ml_dtypes(scale):
    values, factor = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn), np.float32(scale)
    in_output = values.astype(ml_dtypes.bfloat16) * factor.astype(ml_dtypes.bfloat16)
    in_float32 = (values.astype(np.float32) * factor).astype(ml_dtypes.bfloat16)
    for convention, expected in (("output", in_output), ("float32", in_float32)):
        assert_same_bits(
            scaled_codes(scale, convention).nan_to_num(9), oracles.to_torch(expected, torch.bfloat16).nan_to_num(9)
        )


def test_a_failure_says_when_the_other_scaling_convention_fits():
    def open_table(folder, prefix, device):
        table = Fp8Table(folder, prefix)
        return lambda ids: table.dequantize(table(ids))

    (failure,) = samebits.check(contracts.fp8_lookup(open_table, "float32"), "cpu", case="reference").failures
    assert 'state scale_in="output"' in failure.message


class Hash:
    def __init__(self, config, device):
        self.config = config

    def __call__(self, *batch):
        return ngram_ids(self.config, *batch)


def test_the_ngram_answers_are_those_of_transformers():
    for scenario in scenarios_of(contracts.ngram_ids(Hash), Purpose.ANSWERS, 0, CPU):
        case = scenario.draw(60)
        assert_same_bits(case.answer.returned, oracles.ngram_ids(scenario.build(CPU, torch.clone).config, *case.inputs))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: contracts.int4_linear(dense, accumulate="fp16"), "accumulate"),
        (lambda: contracts.int4_linear(dense, group_sizes=()), "group_sizes"),
        (lambda: contracts.int4_linear(dense, dtypes=(torch.int8,)), "dtypes"),
        (lambda: contracts.int4_linear(dense, multiple_of=64), "pair"),
        (lambda: contracts.fused_shards(None), "function"),
        (lambda: contracts.fp8_lookup(dense, scale_in="bf16"), "scale_in"),
    ],
)
def test_bad_options_are_refused(make, cause):
    with pytest.raises(InputError, match=cause):
        make()


def test_a_sampler_is_only_ever_given_distributions():
    totals = []

    def verify(drafts, q, p, generator):
        totals.extend(table.sum(dim=2).unique().tolist() for table in (q, p))
        return torch.cat([drafts, drafts[:, :1]], dim=1)

    samebits.check(contracts.rejection_sampler(verify), "cpu")
    assert {total for found in totals for total in found} == {1.0}
