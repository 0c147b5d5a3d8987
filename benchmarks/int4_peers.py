"""The fused kernel beside every peer, in turns, at 1 and 16 rows. It needs a Hopper GPU, GemLite and $VLLM_KERNELS.

Times are the GPU's, in a CUDA graph that rotates through more weights than the L2 cache holds.
Every output is checked.
"""

import runpy
import statistics
from functools import partial
from pathlib import Path

import torch

from samebits import find_difference
from samebits.adapters import gemlite
from samebits.adapters.torch.int4 import prepare_dense, prepare_int4
from samebits.core import paths
from samebits.core.bits.seeded import Seeded
from samebits.core.timing import GraphTimer, copies_to_outgrow_the_cache
from samebits.harness.benchmark import copy_bandwidth

SHAPES = [(2048, 2048), (6144, 2048), (11264, 2048), (2048, 5632), (28672, 4096), (4096, 14336)]
UNTUNED_SHAPES = [(1024, 4096), (5120, 5120), (3584, 18944), (14336, 4096)]


def contenders() -> dict:
    vllm = runpy.run_path(str(Path(__file__).with_name("vllm_026_kernels.py")))
    return {
        "fused": runpy.run_path(str(paths.FIXTURES / "subjects/fused_on_gpu.py"))["prepare"],
        "cuBLAS": prepare_dense,
        "torch": prepare_int4,
        "Marlin": vllm["prepare_marlin"],
        "Machete": vllm["prepare_machete"],
        "GemLite": gemlite.prepare,
    }


def race(prepares: dict, outputs: int, columns: int, group_size: int):
    """Sparse rows of ones, on which even a kernel that rounds its partial sums is exact."""
    bits = Seeded("peers", columns)
    codes = bits.integers(-8, 7, (512, columns)).to("cuda", torch.int8).repeat(outputs // 512, 1)
    scales = bits.floats((outputs, columns // group_size), torch.bfloat16, (-6, -5), bits=1).cuda()
    dense, nbytes = codes.float() * scales.repeat_interleave(group_size, dim=1), codes.numel() // 2 + scales.nbytes
    layers = {
        name: [prepare(codes, scales.clone(), group_size) for _ in range(max(4, copies_to_outgrow_the_cache(nbytes)))]
        for name, prepare in prepares.items()
        if name != "Machete" or group_size == 128
    }
    for rows in (1, 16):
        x = torch.zeros(rows, columns).scatter(1, bits.integers(0, columns - 1, (rows, 8)), 1).cuda().bfloat16()
        graphs = {name: GraphTimer([partial(layer, x) for layer in copies]) for name, copies in layers.items()}
        rounds = [{name: graph() for name, graph in graphs.items()} for _ in range(9)]
        for name, graph in graphs.items():
            assert not find_difference(graph.last_output + 0, (x.float() @ dense.T).bfloat16() + 0), name
        yield (
            rows,
            {name: statistics.median(times[name] for times in rounds) for name in graphs},
            nbytes / copy_bandwidth(),
        )


def main() -> None:
    prepares = contenders()
    print(f"{torch.cuda.get_device_name()}, copy bandwidth {copy_bandwidth() / 1e12:.2f} TB/s; microseconds")
    for group_size, shapes in ((32, SHAPES), (128, SHAPES), (128, UNTUNED_SHAPES)):
        speedups = []
        for outputs, columns in shapes:
            for rows, times, floor in race(prepares, outputs, columns, group_size):
                speedups.append(min(seconds for name, seconds in times.items() if name != "fused") / times["fused"])
                listed = ", ".join(
                    f"{name} {seconds * 1e6:.1f}" for name, seconds in (times | {"floor": floor}).items()
                )
                print(
                    f"{outputs} x {columns}, groups of {group_size}, {rows} rows: {listed}: {speedups[-1]:.2f}x",
                    flush=True,
                )
        print(f"geometric mean {statistics.geometric_mean(speedups):.2f}x the best peer, lowest {min(speedups):.2f}x")


if __name__ == "__main__":
    with torch.no_grad():
        main()
