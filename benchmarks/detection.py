"""How many of the INT4, shard and general planted faults each way of testing catches.

The two peers get what an ordinary unit test gives them: one realistic shape, random data, and a sound reference.
"""

import argparse
import json
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

import samebits
from samebits import PackedWeight, Subject
from samebits.harness.judge import Judge
from samebits.inference.packed.reference import split_nibbles
from samebits.jobs.suites.shipped import controls, is_caught

TOPICS = ("int4", "shards", "any")
ROWS, N, K, GROUP = 16, 256, 1024, 32


def row_sum(x: torch.Tensor) -> torch.Tensor:
    return x.float().sum(dim=1).bfloat16()


# What each general fault is meant to compute; the others double their input.
MEANT = {
    "input_changed": lambda x: F.silu(x) * 2,
    "reads_unwritten_memory": row_sum,
    "changes_from_run_to_run": row_sum,
    "changes_with_the_batch": row_sum,
    "changes_with_the_layout": row_sum,
    "stale_rows_in_a_workspace": lambda x: (x - x.float().mean(dim=0)).bfloat16(),
    "cache_keyed_by_address": lambda x: x.float() * 2,
    "fused_rounding_claims_compile": lambda x: F.rms_norm(x, x.shape[1:]) * 1.1,
}


def unit_test(name: str, subject: Subject, device: str) -> tuple[Callable[..., torch.Tensor], list[torch.Tensor], Any]:
    """Returns the function, its arguments and the expected result."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int, spread: float = 1.0) -> torch.Tensor:
        return (torch.randn(shape, generator=generator) * spread).bfloat16().to(device)

    if subject.contract is None:
        (x,) = (tensor.to(device) for tensor in subject.inputs(ROWS, generator))
        return subject.build(torch.device(device)), [x], MEANT.get(name, lambda x: x * 2)(x.clone())

    under_test, weight = subject.contract.kernel, samebits.pack(random(N, K, spread=0.02), GROUP)
    if subject.contract.contract.name == "int4_linear":
        x, codes = random(ROWS, K), split_nibbles(weight.codes, K).to(torch.int8) - 8
        return under_test(codes, weight.scales, GROUP), [x], F.linear(x, weight.dequantize())

    def run(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        whole = PackedWeight(codes, scales, (N, K), GROUP, torch.full_like(scales, 8, dtype=torch.uint8))
        if subject.contract.contract.name == "int4_dequantize":
            return under_test(whole)
        return under_test(enumerate(whole.split_rows([N // 2, N // 4, N // 4]))).dequantize()

    return run, [weight.codes, weight.scales], weight.dequantize()


def fails(test: Callable[..., object], *arguments: object) -> bool:
    try:
        test(*arguments)
    except Exception:
        return True
    return False


def with_assert_close(name: str, subject: Subject, device: str) -> None:
    function, arguments, expected = unit_test(name, subject, device)
    torch.testing.assert_close(function(*arguments), expected, rtol=1e-2, atol=1e-2)


def with_opcheck(name: str, subject: Subject, device: str) -> None:
    function, arguments, expected = unit_test(name, subject, device)
    schema = f"({', '.join(f'Tensor input{number}' for number in range(len(arguments)))}) -> Tensor"
    op = torch.library.custom_op(f"detection::{name}", function, mutates_args=(), schema=schema)
    op.register_fake(lambda first, *_: first.new_empty(expected.shape, dtype=expected.dtype))
    torch.library.opcheck(op, tuple(arguments))


def detections(device: str) -> dict[str, dict[str, bool]]:
    # Neither peer may fail for a reason of this script's making.
    sound = Subject(
        lambda device: lambda x: x * 2, lambda rows, generator: (torch.randn(rows, 8, generator=generator),)
    )
    with_assert_close("sound", sound, device)
    with_opcheck("sound", sound, device)
    return {
        fault.name: {
            "assert_close": fails(with_assert_close, fault.name, fault.subject, device),
            "opcheck": fails(with_opcheck, fault.name, fault.subject, device),
            "samebits": any(map(is_caught, Judge(fault.subject, fault.assignment(device)).outcomes())),
        }
        for fault in controls()
        if fault.topic in TOPICS
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    found = detections(parser.parse_args().device)
    for name, by in found.items():
        print(f"{name:40} {' '.join(tool for tool, caught in by.items() if caught)}")
    tools = next(iter(found.values()))
    print(json.dumps({"faults": len(found)} | {tool: sum(by[tool] for by in found.values()) for tool in tools}))
