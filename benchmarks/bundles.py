"""How fast `verify` hashes, and how much memory `pack` takes, on a model and on one ten times its size."""

import hashlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from samebits import Result
from samebits.core.bits.seeded import Seeded
from samebits.core.files.atomic import write_json
from samebits.core.files.sparse import write_sparse_file
from samebits.jobs.verify.verification import verify

# Ouro-1.4B's layer.
SHAPES = {f"self_attn.{name}_proj": (2048, 2048) for name in "qkvo"}
SHAPES |= {"mlp.gate_proj": (5632, 2048), "mlp.up_proj": (5632, 2048), "mlp.down_proj": (2048, 5632)}
MIB = 1 << 20


def write_model(folder: Path, layers: int) -> None:
    folder.mkdir()
    layer = {name: Seeded(name).uniform(shape, torch.bfloat16) for name, shape in SHAPES.items()}
    for number in range(layers):
        tensors = {f"model.layers.{number}.{name}.weight": tensor for name, tensor in layer.items()}
        write_sparse_file(folder / f"{number}.safetensors", tensors)


def write_llama(folder: Path, layers: int) -> None:
    """Adds what makes those layers a whole Llama, which an export needs."""
    names = [f"layers.{n}.{norm}_layernorm" for n in range(layers) for norm in ("input", "post_attention")]
    tensors = {f"model.{name}.weight": torch.ones(2048, dtype=torch.bfloat16) for name in (*names, "norm")}
    tensors["model.embed_tokens.weight"] = Seeded("embedding").uniform((512, 2048), torch.bfloat16)
    write_sparse_file(folder / "rest.safetensors", tensors)
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 16, "vocab_size": 512}
    config = {"model_type": "llama", "num_hidden_layers": layers, "tie_word_embeddings": True}
    write_json(folder / "config.json", config | sizes)


def measured(code: str) -> tuple[float, float]:
    """The seconds and the peak resident MiB of a fresh interpreter."""
    report = "print(next(line.split()[1] for line in open('/proc/self/status') if 'VmHWM' in line))"
    start = time.perf_counter()
    printed = subprocess.check_output([sys.executable, "-c", f"{code}\n{report}"], text=True)
    return time.perf_counter() - start, int(printed.split()[-1]) / 1024


def command(*arguments: object) -> str:
    return f"from samebits.cli import app\napp({list(map(str, arguments))}, standalone_mode=False)"


def sha256_on_all_cores(bundle: Path) -> None:
    def digest(path: Path) -> bytes:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(digest, bundle.iterdir()))


def verifying(bundle: Path) -> None:
    verify(result := Result("verify", ""), str(bundle))
    assert result


def main() -> None:
    _, interpreter = measured("import samebits.cli, samebits.inference.bundles.packing")
    _, with_transformers = measured("import samebits.cli, samebits.jobs.pack, transformers.models.llama.modeling_llama")
    largest = 2 * max(rows * columns for rows, columns in SHAPES.values()) / MIB
    print(f"the interpreter takes {interpreter:.0f} MiB, and the largest tensor {largest:.0f} MiB")
    for layers in (3, 30):
        with tempfile.TemporaryDirectory() as scratch:
            model, bundle = Path(scratch, "model"), Path(scratch, "bundle")
            write_model(model, layers)
            seconds, peak = measured(command("pack", model, bundle, "--device", "cpu"))
            size = sum(path.stat().st_size for path in model.iterdir()) / MIB
            print(
                f"pack, {size:,.0f} MiB: {seconds:.1f} s, {(peak - interpreter) / largest:.2f} times the largest tensor"
            )

            times: dict[object, list[float]] = {verifying: [], sha256_on_all_cores: []}
            for work in [verifying, sha256_on_all_cores] * 9:
                start = time.perf_counter()
                work(bundle)
                times[work].append(time.perf_counter() - start)
            ours, peer = map(statistics.median, times.values())
            size = sum(path.stat().st_size for path in bundle.iterdir()) / MIB
            print(f"verify, {size:,.0f} MiB: {size / ours:,.0f} MiB/s, {peer / ours:.0%} of SHA-256 on all cores")
            for options in ([], ["--against", model]):
                seconds, peak = measured(command("verify", bundle, "--out", Path(scratch, "out"), *options))
                print(f"samebits verify {' '.join(options[:1])}: {seconds:.1f} s, {peak:.0f} MiB")

            write_llama(model, layers)
            export = command(
                "pack", model, Path(scratch, "export"), "--format", "compressed-tensors", "--device", "cpu"
            )
            seconds, peak = measured(export)
            print(f"export: {seconds:.1f} s, {peak:.0f} MiB, of which {with_transformers:.0f} are the imports")


if __name__ == "__main__":
    main()
