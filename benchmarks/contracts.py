"""Times the judging of one subject of each listed contract on the CPU, with every default check and size.

python benchmarks/contracts.py                  # all of them
python benchmarks/contracts.py rms_norm rotary

Each is judged in a process of its own, so that the peak of memory is its own. The exit code is 1 if a subject
does not pass, or if it takes more time or memory than its limit.
"""

import argparse
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import torch

import samebits
from samebits import contracts
from samebits.core import paths
from samebits.jobs.check.targets import subjects_of

ROW_SECONDS, GEMM_SECONDS, MOST_GIB = 10, 30, 4


def adapter(library: str, name: str) -> samebits.Subject:
    return subjects_of(library)[name].subject_on("cpu")


def sound_kernel(topic: str, name: str) -> Callable:
    """Returns the kernel of a subject in fixtures/subjects, without the small sizes that it is given there."""
    return subjects_of(str(paths.FIXTURES / "subjects" / f"{topic}.py"))[name].contract.kernel


def one_expert_at_a_time(gate_up, down) -> Callable:
    """Returns a plain layer of experts in float32, since many CPUs multiply bfloat16 matrices slowly."""
    gate_up, down = (one.float() if torch.is_tensor(one) else one.dequantize() for one in (gate_up, down))

    def layer(x, ids, weights):
        y = torch.zeros(x.shape)
        for expert in ids.unique().tolist():
            tokens, slots = (ids == expert).nonzero().T
            gate, up = (x[tokens].float() @ gate_up[expert].T).chunk(2, dim=1)
            y[tokens] += (torch.nn.functional.silu(gate) * up) @ down[expert].T * weights[tokens, slots, None]
        return y.to(x.dtype)

    return layer


# For each contract, its limit in seconds and what makes its subject.
LISTED: dict[str, tuple[int, Callable[[], samebits.Subject]]] = {
    "rms_norm": (ROW_SECONDS, lambda: adapter("torch", "rms_norm")),
    "gated_activation": (ROW_SECONDS, lambda: adapter("torch", "silu")),
    "rotary": (ROW_SECONDS, lambda: contracts.rotary(sound_kernel("row_by_row", "fused_rotary"))),
    "quantize": (ROW_SECONDS, lambda: contracts.quantize(sound_kernel("row_by_row", "floored_quantizer"))),
    "logit_filter": (
        ROW_SECONDS,
        lambda: contracts.logit_filter(sound_kernel("row_by_row", "filter_without_ties"), mutates=(0,)),
    ),
    "router": (ROW_SECONDS, lambda: contracts.router(sound_kernel("experts", "router_on_the_logits"))),
    "experts": (GEMM_SECONDS, lambda: contracts.experts(one_expert_at_a_time)),
    "experts-fp8": (GEMM_SECONDS, lambda: contracts.experts(one_expert_at_a_time, "fp8-block")),
    "int4_linear": (GEMM_SECONDS, lambda: adapter("torch", "dense_linear")),
    "int4_linear-zero-points": (
        GEMM_SECONDS,
        lambda: contracts.int4_linear(sound_kernel("scaled", "w4a8"), (128,), zero_points=True, quantizes_to="fp8-row"),
    ),
    "scaled_linear": (GEMM_SECONDS, lambda: contracts.scaled_linear(sound_kernel("scaled", "dequantized_operands"))),
    "scaled_linear-nvfp4": (
        GEMM_SECONDS,
        lambda: contracts.scaled_linear(sound_kernel("scaled", "dequantized_operands"), "nvfp4", "nvfp4"),
    ),
}


def passes_within_limits(name: str) -> bool:
    limit, make_subject = LISTED[name]
    subject = make_subject()
    started, used = time.perf_counter(), time.process_time()
    result = samebits.check(subject, "cpu")
    seconds, used = time.perf_counter() - started, time.process_time() - used
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    cases = sum(outcome.facts.get("cases", 0) for outcome in result.outcomes)
    is_within = seconds <= limit and peak < MOST_GIB
    print(
        f"{name}: {result.verdict}, {cases:,} cases in {seconds:.1f} s of {limit} ({used:.1f} s of processor time, "
        f"{torch.get_num_threads()} threads), at most {peak:.2f} GiB of {MOST_GIB}{'' if is_within else ': OVER'}",
        flush=True,
    )
    return bool(result) and is_within


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("contracts", nargs="*", help=f"among {', '.join(LISTED)}")
    names = parser.parse_args().contracts or list(LISTED)
    if unknown := [name for name in names if name not in LISTED]:
        parser.error(f"{unknown[0]} is not listed")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        verdicts = list(pool.map(passes_within_limits, names))
    sys.exit(not all(verdicts))
