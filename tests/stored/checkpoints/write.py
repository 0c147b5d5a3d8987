"""Writes the samples in this folder with the real quantizers: `python write.py WRITER`. README.md has the versions."""

import copy
import sys
import tempfile
from pathlib import Path

import torch
import transformers

HERE = Path(__file__).parent
KEPT = ["config.json", "model.safetensors", "hf_quant_config.json", "quantize_config.json"]
SIZES = {"vocab_size": 16, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "bos_token_id": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "tie_word_embeddings": False, "eos_token_id": 2}
TOKENS = torch.randint(3, 16, (8, 1, 64), generator=torch.Generator().manual_seed(0))
tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


def load(source="llama"):
    return transformers.AutoModelForCausalLM.from_pretrained(HERE / source, torch_dtype=torch.bfloat16)


def keep(name, save):
    with tempfile.TemporaryDirectory() as scratch:
        save(scratch)
        (HERE / name).mkdir(exist_ok=True)
        for path in (path for path in Path(scratch).iterdir() if path.name in KEPT):
            (HERE / name / path.name).write_bytes(path.read_bytes())


def sources():
    for name in ("llama", "starcoder2"):
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(name, **SIZES))
        for key, weight in model.state_dict().items():
            if "norm.weight" in key:
                weight.log_normal_(0, 0.7)
            else:
                weight.normal_(0, 0.02).mul_(torch.randn(len(weight), *[1] * (weight.ndim - 1)).mul(0.4).exp())
            if "q_proj.weight" in key:
                weight[2::8].abs_()  # so that an asymmetric quantizer gives these rows a zero point of 0
        keep(name, model.bfloat16().save_pretrained)


def modelopt():
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    fp8 = {"num_bits": (4, 3), "axis": None}
    attention = [{"quantizer_name": f"*self_attn*{side}_quantizer", "cfg": fp8} for side in ("weight", "input")]
    for name, more in (("nvfp4", mtq.FP8_KV_CFG["quant_cfg"]), ("mixed", attention)):
        recipe = copy.deepcopy(mtq.NVFP4_DEFAULT_CFG)
        recipe["quant_cfg"] += more
        model = mtq.quantize(load(), recipe, lambda model: model(TOKENS[0]))
        keep(f"llama-modelopt-{name}", lambda folder, model=model: export_hf_checkpoint(model, export_dir=folder))


def llmcompressor():
    from compressed_tensors.quantization import preset_name_to_scheme as preset
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier
    from llmcompressor.modifiers.smoothquant import SmoothQuantModifier

    groups = {"attention": preset("FP8", ["re:.*self_attn.*proj"]), "mlp": preset("NVFP4", ["re:.*mlp.*proj"])}
    cache = {"num_bits": 8, "type": "float", "strategy": "tensor"}
    recipes = {
        "mixed": QuantizationModifier(config_groups=groups, ignore=["lm_head"], kv_cache_scheme=cache),
        "smoothquant": [SmoothQuantModifier(), GPTQModifier(targets="Linear", scheme="W8A8", ignore=["lm_head"])],
    }
    data = Dataset.from_list([{"input_ids": row[0].tolist(), "attention_mask": [1] * 64} for row in TOKENS])
    for name, recipe in recipes.items():
        oneshot(model := load(), recipe=recipe, dataset=data, processor=tokenizer, num_calibration_samples=8)
        keep(f"llama-llmcompressor-{name}", model.save_pretrained)


def autoround():
    from auto_round import AutoRound

    mixed = {"group_size": 32, "layer_config": {"down_proj": {"bits": 8}, "o_proj": {"bits": 16}}}
    for name, options in (("mixed", mixed), ("nvfp4", {"scheme": "NVFP4"})):
        data = {"dataset": list(TOKENS), "nsamples": 8, "seqlen": 64, "batch_size": 2}
        (tuned := AutoRound(load(), tokenizer, iters=20, device_map="cpu", **data, **options)).quantize()
        keep(f"llama-autoround-{name}", lambda folder, tuned=tuned: tuned.save_quantized(folder, format="auto_round"))


def gptqmodel():
    from gptqmodel import GPTQModel, QuantizeConfig

    with tempfile.TemporaryDirectory() as source:
        load().save_pretrained(source)
        tokenizer.save_pretrained(source)
        settings = QuantizeConfig(bits=4, group_size=32, sym=False, offload_to_disk=False)
        model = GPTQModel.load(source, settings, device="cpu")
        model.quantize([{"input_ids": row[0].tolist(), "attention_mask": [1] * 64} for row in TOKENS])
        keep("llama-gptqmodel", model.save)


def autoawq():
    from awq import AutoAWQForCausalLM

    # AutoAWQ backs up a layer with .cpu() while it searches. That makes a copy only on a GPU.
    torch.Tensor.cpu = torch.Tensor.clone
    model = AutoAWQForCausalLM.from_pretrained(
        str(HERE / "starcoder2"), torch_dtype=torch.bfloat16, device_map="cpu", trust_remote_code=False
    )
    settings = {"zero_point": True, "q_group_size": 32, "w_bit": 4, "version": "GEMM"}
    model.quantize(tokenizer, settings, calib_data=TOKENS[:, 0].tolist(), max_calib_seq_len=64)
    keep("starcoder2-autoawq", model.save_quantized)


globals()[sys.argv[1]]()
