"""How long `samebits check` takes for one subject, and for a file of many.

python benchmarks/check_time.py tiny            twelve norms of 64 columns; the target is 3 times one, on two cores
python benchmarks/check_time.py int4 [OPTIONS]  ten int4_linear subjects; the target is 60 s, on a GPU and 16 cores

Further options go to the command. `--jobs 1` shows what the shared imports alone are worth.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TINY = """
import torch
from samebits import Subject

def norm(eps):
    return Subject(
        build=lambda device: torch.nn.RMSNorm(64, eps=eps).to(device),
        inputs=lambda rows, generator: (torch.randn(rows, 64, generator=generator),),
        formula=lambda x: x * (x.square().mean(dim=1, keepdim=True) + eps).rsqrt(),
    )

subjects = [norm(1e-6 * (number + 1)) for number in range({count})]
"""
INT4 = """
import torch.nn.functional as F
from samebits import contracts

def prepare(codes, scales, group_size):
    weight = codes * scales.repeat_interleave(group_size, dim=1)[:, : codes.shape[1]]
    return lambda x: F.linear(x.float(), weight.float()).to(x.dtype)

subjects = [contracts.int4_linear(prepare) for _ in range({count})]
"""


def cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def timed(source, count, options):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "many.py").write_text(source.format(count=count))
        command = [sys.executable, "-m", "samebits", "check", f"{folder}/many.py", "--out", f"{folder}/out", *options]
        started, used = time.monotonic(), cpu_seconds()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        seconds, receipt = time.monotonic() - started, json.loads(Path(folder, "out/receipt.json").read_text())
    assert len(receipt["subjects"]) == count
    at_a_time = receipt["workers"]["processes"]
    print(f"{count:2} subjects, {at_a_time:2} at a time: {seconds:5.1f} s, and {cpu_seconds() - used:5.1f} s of CPU")
    return seconds


if __name__ == "__main__":
    source, count = {"tiny": (TINY, 12), "int4": (INT4, 10)}[sys.argv[1]]
    one, many = (timed(source, subjects, sys.argv[2:]) for subjects in (1, count))
    print(f"{count} take {many / one:.2f} times as long as one")
