"""Times the judging of attention subjects, or runs the three finest planted faults under many seeds.

python benchmarks/attention.py                                   # torch's SDPA, with the contract's defaults
python benchmarks/attention.py --device cuda vllm:flash_attention_3
python benchmarks/attention.py --seeds 20
"""

import argparse
import resource
import sys
import time
from functools import partial

import torch
from torch.nn.attention import SDPBackend

import samebits
from samebits.adapters.torch.attention import sdpa
from samebits.harness.judge import Judge
from samebits.jobs.check.targets import subjects_of
from samebits.jobs.suites.shipped import Control, is_caught

FINEST = ("one_key_of_32768_lost", "window_one_too_wide_in_decode", "scale_one_percent_off")


def subject_named(name: str, device: str, features: list[str]) -> samebits.Subject:
    if name == "sdpa":
        return samebits.contracts.attention(partial(sdpa, SDPBackend.FLASH_ATTENTION), features=features)
    library, _, adapter = name.partition(":")
    return subjects_of(library)[adapter].subject_on(device)


def time_judging(name: str, device: str, features: list[str]) -> bool:
    """On a GPU it is judged twice, since the first run includes the subject's own compiling."""
    subject = subject_named(name, device, features)
    for run in ("first run", "second run")[: 1 + (device == "cuda")]:
        started, used = time.perf_counter(), time.process_time()
        result = samebits.check(subject, device)
        seconds, used = time.perf_counter() - started, time.process_time() - used
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        cases = sum(outcome.facts.get("cases", 0) for outcome in result.outcomes)
        print(
            f"{name}, {run}: {result.verdict}, {cases:,} cases in {seconds:.1f} s ({used:.1f} s of processor time, "
            f"{torch.get_num_threads()} threads), at most {peak:.2f} GiB of host memory",
            flush=True,
        )
    return bool(result)


def sweep(device: str, seeds: int) -> bool:
    counts = []
    for name in FINEST:
        fault = Control("attention", name, "reference")
        judges = (Judge(fault.subject, fault.assignment(device, seed)) for seed in range(seeds))
        counts.append(sum(is_caught(outcome) for judge in judges for outcome in judge.outcomes()))
        print(f"{name}: caught under {counts[-1]} of {seeds} seeds", flush=True)
    return min(counts) == seeds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("subject", nargs="?", default="sdpa", help="sdpa, or LIBRARY:ADAPTER")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--features", nargs="+", default=[], help="for sdpa, which takes window and fp8-cache")
    parser.add_argument("--seeds", type=int)
    options = parser.parse_args()
    if options.seeds:
        sys.exit(not sweep(options.device, options.seeds))
    sys.exit(not time_judging(options.subject, options.device, options.features))
