"""Times the judging of one subject of each row-by-row contract on the CPU, with every default check and size."""

import resource
import sys
import time

import torch

import samebits
from samebits import contracts
from samebits.adapters import transformers as layers
from samebits.core import paths
from samebits.jobs.check.targets import subjects_of

SOUND = subjects_of(str(paths.FIXTURES / "subjects" / "row_by_row.py"))
SUBJECTS = {
    "rms_norm": layers.rms_norm.subject_on("cpu"),
    "gated_activation": layers.silu.subject_on("cpu"),
    "rotary": layers.rotary_halves.subject_on("cpu"),
    "quantize": contracts.quantize(SOUND["floored_quantizer"].contract.kernel),
    "logit_filter": contracts.logit_filter(SOUND["filter_without_ties"].contract.kernel, mutates=(0,)),
}

if __name__ == "__main__":
    layers.normalize(torch.ones(1, 1), torch.ones(1), 1e-6)  # importing transformers is no part of judging
    verdicts = []
    for name, subject in SUBJECTS.items():
        started, used = time.perf_counter(), time.process_time()
        verdicts.append(result := samebits.check(subject, "cpu"))
        seconds, used = time.perf_counter() - started, time.process_time() - used
        cases = sum(outcome.facts.get("cases", 0) for outcome in result.outcomes)
        print(f"{name}: {result.verdict}, {cases:,} cases in {seconds:.1f} s ({used:.1f} s of processor time)")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{torch.get_num_threads()} threads, at most {peak:.2f} GiB of host memory")
    sys.exit(not all(verdicts))
