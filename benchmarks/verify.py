"""How fast `verify --against` is beside compressed-tensors, how much memory it takes, and how it grows with experts.

`python benchmarks/verify.py [LAYERS]`. The default of 30 layers makes a source of 3 GB. It needs the `test` extra.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import safetensors
import safetensors.torch
import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.quantization import QuantizationScheme, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

from samebits import Result
from samebits.core.bits.seeded import Seeded
from samebits.core.files.model_files import ModelFiles, open_model
from samebits.jobs.verify.architecture import Architecture, built
from samebits.jobs.verify.verification import verify

# The scheme, and how many steps of noise the weights get before they are rounded, as error compensation gives them.
CASES = {
    "INT4, rounded": ("W4A16", 0),
    "INT4, with GPTQ's error": ("W4A16", 0.35),
    "FP8 in blocks": ("FP8_BLOCK", 0),
    "NVFP4": ("NVFP4A16", 0),
}
MIB = 1 << 20


def bell(name: str, shape: tuple[int, ...]) -> torch.Tensor:
    """Returns seeded values with a standard deviation of 1."""
    return sum(Seeded(name, term).uniform(shape, torch.float32) for term in range(3))


def compressor_of(scheme: QuantizationScheme) -> type[BaseCompressor]:
    return BaseCompressor.get_value_from_registry(infer_module_format(torch.nn.Linear, scheme).value)


def compressed(weight: torch.Tensor, scheme: QuantizationScheme, noise: float) -> dict[str, torch.Tensor]:
    rows, columns = scheme.weights.block_structure or (1, scheme.weights.group_size)
    blocks = weight.view(-1, rows, weight.shape[1] // columns, columns)
    parts = {}
    if scheme.weights.strategy == "tensor_group":
        parts["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    ends = blocks.amin(dim=(1, 3)), blocks.amax(dim=(1, 3))
    scales, zeros = calculate_qparams(*ends, scheme.weights, parts.get("weight_global_scale"))
    if noise:
        weight = weight + (noise * scales.repeat_interleave(columns, 1) * bell("noise", weight.shape)).to(weight.dtype)
    return compressor_of(scheme).compress(
        parts | {"weight": weight, "weight_scale": scales, "weight_zero_point": zeros}, scheme
    )


def write(folder: Path, config: transformers.PreTrainedConfig, case: str | None) -> None:
    """Writes the dense model, or its quantized checkpoint. Matrices of one shape are alike, which saves time."""
    config.save_pretrained(folder)
    settings, scheme = config.to_dict(), case and preset_name_to_scheme(CASES[case][0], ["Linear"])
    made, shards = {}, {}
    for name, shape in Architecture(ModelFiles("", None, folder, settings, {})).shapes.items():
        is_quantized = bool(scheme) and name.endswith("_proj.weight")
        if (shape, is_quantized) not in made:
            weight = (0.02 * bell(str(shape), shape)).bfloat16()
            made[shape, is_quantized] = (
                compressed(weight, scheme, CASES[case][1]) if is_quantized else {"weight": weight}
            )
        layer = name.split(".")[2] if ".layers." in name else "other"
        parts = {name.removesuffix("weight") + part: tensor for part, tensor in made[shape, is_quantized].items()}
        shards.setdefault(layer, {}).update(parts)
    for layer, tensors in shards.items():
        safetensors.torch.save_file({name: t.clone() for name, t in tensors.items()}, folder / f"{layer}.safetensors")
    if scheme:
        settings["quantization_config"] = {
            "quant_method": "compressed-tensors", "format": infer_module_format(torch.nn.Linear, scheme).value,
            "config_groups": {"all": scheme.model_dump(mode="json")}, "ignore": ["lm_head"],
        }  # fmt: skip
    (folder / "config.json").write_text(json.dumps(settings))


def with_samebits(checkpoint: Path, source: Path) -> None:
    verify(result := Result("verify", ""), str(checkpoint), str(source))
    assert result, result


def with_compressed_tensors(checkpoint: Path, source: Path) -> None:
    """Decompresses each weight, and takes its relative error."""
    settings = json.loads((checkpoint / "config.json").read_text())["quantization_config"]
    scheme = QuantizationScheme.model_validate(settings["config_groups"]["all"])
    for path in source.glob("*.safetensors"):
        with safetensors.safe_open(path, "pt") as dense, safetensors.safe_open(checkpoint / path.name, "pt") as packed:
            names, stored = dense.keys(), packed.keys()
            for name in names:
                module = name.removesuffix("weight")
                parts = {key.removeprefix(module): packed.get_tensor(key) for key in stored if key.startswith(module)}
                restored = compressor_of(scheme).decompress(parts, scheme) if len(parts) > 1 else parts
                original = dense.get_tensor(name).float()
                assert (restored["weight"].float() - original).norm() < 0.25 * original.norm()


def report_on(work: str, checkpoint: str, source: str) -> None:
    """Prints the wall and CPU seconds of the work, and the MiB that it adds to the process. Imports are left out."""

    def resident(field: str) -> float:
        return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 1024

    built(open_model(source))
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start, cpu = resident("VmRSS"), time.perf_counter(), time.process_time()
    globals()[work](Path(checkpoint), Path(source))
    print(time.perf_counter() - start, time.process_time() - cpu, resident("VmHWM") - before)


def measured(work: str, checkpoint: Path, source: Path) -> list[float]:
    os.sync()  # or whichever side runs first would wait for the files to be written
    printed = subprocess.check_output([sys.executable, __file__, work, checkpoint, source], text=True)
    return [float(number) for number in printed.split()[-3:]]


def main(layers: int) -> None:
    sizes = {"vocab_size": 2048, "hidden_size": 2048, "num_attention_heads": 16, "tie_word_embeddings": False}
    config = transformers.LlamaConfig(**sizes, intermediate_size=5632, num_hidden_layers=layers)
    with tempfile.TemporaryDirectory() as scratch:
        write(source := Path(scratch, "source"), config, None)
        largest, size = 2 * 2048 * 5632 / MIB, sum(path.stat().st_size for path in source.iterdir()) / MIB
        print(f"a source of {size:,.0f} MiB, whose largest tensor has {largest:.0f}; {torch.get_num_threads()} threads")
        for case in CASES:
            write(checkpoint := Path(scratch, case), config, case)
            ours, peer = (measured(work, checkpoint, source) for work in ("with_samebits", "with_compressed_tensors"))
            print(
                f"{case}: {ours[0]:.1f} s ({ours[1]:.1f} s of CPU), compressed-tensors {peer[0]:.1f} s",
                f"({peer[1]:.1f}):",
                f"{peer[0] / ours[0]:.1f} ({peer[1] / ours[1]:.1f}) times its speed;",
                f"memory {ours[2] / largest:.1f} and {peer[2] / largest:.1f} times the largest tensor",
            )

    sizes |= {"vocab_size": 64, "hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2}
    for moe_layers in (max(1, layers * 4 // 30), layers * 40 // 30):
        config = transformers.Qwen3MoeConfig(
            **sizes, moe_intermediate_size=128, num_experts=250, num_hidden_layers=moe_layers
        )
        with tempfile.TemporaryDirectory() as scratch:
            write(source := Path(scratch, "source"), config, None)
            write(checkpoint := Path(scratch, "checkpoint"), config, "INT4, rounded")
            (wall, cpu, memory), count = measured("with_samebits", checkpoint, source), 750 * moe_layers
            print(f"{count:,} expert matrices: {wall:.1f} s, {1000 * cpu / count:.2f} ms of CPU each, {memory:.0f} MiB")


if __name__ == "__main__":
    if len(sys.argv) == 4:
        report_on(*sys.argv[1:])
    else:
        main(int(sys.argv[1]) if sys.argv[1:] else 30)
