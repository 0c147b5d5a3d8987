"""Decides which layers an export packs and what its config says, and refuses what the loaders would not load."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from samebits.core.errors import InputError
from samebits.core.files.model_files import ModelFiles
from samebits.inference.architecture import Loading, meta_model
from samebits.inference.bundles.fitting import require_installable
from samebits.inference.bundles.packing import plan_bundle
from samebits.inference.packed.placement import StoredProjections
from samebits.inference.refusals import restated

GROUP_SIZES = (32, 64, 128)  # those of Marlin, which is vLLM's INT4 kernel on most GPUs


@dataclass(frozen=True)
class Plan:
    shapes: dict[str, tuple[int, ...]]  # of the projections to pack, by the stored name of the layer
    dtype: torch.dtype
    group_size: int
    config: dict[str, Any]
    cast: set[str]  # the dense tensors that change to `dtype`


def plan_export(files: ModelFiles, group_size: int, dtype: str) -> Plan:
    """Returns the plan, which packs the bundle's projections in the language model.

    Those of a vision tower stay dense, since many of vLLM's towers take no quantized weights.
    """
    bundle = plan_bundle(files, None, group_size, dtype)
    with restated(f"{files.name} cannot be exported: "):
        if bundle.torch_dtype is torch.float32:
            raise InputError("vLLM's INT4 kernels do not run in float32: pass --dtype bfloat16 or --dtype float16")
        if (model := meta_model(files, bundle.torch_dtype)) is None:
            named = files.config.get("architectures") or files.config.get("model_type")
            raise InputError(f"transformers lacks its architecture, {named}" if named else "it has no config.json")
        loading, shapes = Loading(model, files.tensors), bundle.shapes()
        decoder = set(map(id, model.get_decoder().parameters()))
        in_decoder = {name for name, tensor in loading.state.items() if id(tensor) in decoder}
        sources = require_installable(loading, files, shapes, bundle.torch_dtype)
        packed = {name: source for name, source in sources.items() if name in in_decoder}
        _require_loadable(loading, packed, in_decoder)
        shapes = {layer: shapes[layer] for source in packed.values() for layer in source.layers}
        _require_whole_groups(shapes, group_size)
        settings = _quantization_config(group_size, _dense_layers(loading, files, packed))
        _require_initializable(model, packed)

    # In a quantized checkpoint, some releases of transformers load a renamed tensor in the dtype that it is stored in.
    replaced = {files.tensors[f"{layer}.weight"].dtype for layer in shapes} - {bundle.torch_dtype}
    kept = {stored for stored, name in loading.renamed.items() if loading.state[name].dtype != bundle.torch_dtype}
    cast = {name for name, tensor in files.tensors.items() if tensor.dtype in replaced} - kept
    config = _with_dtype(files.config, bundle.dtype) | {"dtype": bundle.dtype, "quantization_config": settings}
    config.pop("auto_map", None)  # it names code that is not copied, and transformers has the architecture itself
    return Plan(shapes, bundle.torch_dtype, group_size, config, cast)


def _require_loadable(loading: Loading, packed: dict[str, StoredProjections], in_decoder: set[str]) -> None:
    if not packed:
        raise InputError("its language model has no projections")
    for name in sorted(in_decoder):
        is_stack = loading.state[name].ndim == 3 and re.search("expert|moe", name) is not None
        if is_stack and name not in packed:
            raise InputError(
                f"its experts ({name}) are not stored as a gate_proj, up_proj and down_proj for each, so they "
                "would stay dense, which the loaders do not expect in a quantized checkpoint"
            )
        if name in packed and is_stack == (packed[name].rows is None):
            raise InputError(f"transformers splits or reorders {name} as it loads it, and cannot do that in INT4")


def _require_initializable(model: Any, packed: dict[str, StoredProjections]) -> None:
    """Takes the packed layers' weights from the meta model, as loading will, and tries the last step of loading."""
    for name, source in packed.items():
        if source.rows is None:
            model.set_submodule(name.removesuffix(".weight"), nn.Identity())
    try:
        with torch.device("meta"):
            model.initialize_weights()
    except AttributeError as error:
        raise InputError("transformers needs this architecture's dense weights even while it loads them") from error


def _require_whole_groups(shapes: dict[str, tuple[int, ...]], group_size: int) -> None:
    fitting = [size for size in GROUP_SIZES if not any(columns % size for _, columns in shapes.values())]
    if group_size in fitting:
        return
    advice = f"pass --group-size {' or '.join(map(str, fitting))}" if fitting else "only a bundle can hold this model"
    if group_size not in GROUP_SIZES:
        raise InputError(f"vLLM's INT4 kernels take groups of 32, 64 or 128 columns, not {group_size}: {advice}")
    layer, (_, columns) = next(item for item in shapes.items() if item[1][1] % group_size)
    raise InputError(f"the format has no short groups, and {group_size} does not divide {layer}'s {columns}: {advice}")


def _dense_layers(loading: Loading, files: ModelFiles, packed: dict[str, StoredProjections]) -> list[str]:
    """Returns the matrices that stay dense, under transformers' names and under those that vLLM reads from the files.

    A tied head has only the first, and a router is a linear layer only in vLLM.
    """
    modules = dict(loading.model.named_modules())
    dense = {name for name, layer in modules.items() if isinstance(layer, nn.Linear) and f"{name}.weight" not in packed}
    stored_packed = {layer for source in packed.values() for layer in source.layers}
    for layer, tensor in files.weights.items():
        loaded = loading.renamed.get(f"{layer}.weight", "").removesuffix(".weight")
        if len(tensor.shape) == 2 and layer not in stored_packed and not isinstance(modules.get(loaded), nn.Embedding):
            dense.add(layer)
    # Inside a tower, vLLM may use a third set of names, so a part with nothing packed is also ignored as a whole.
    in_packed = {word for name in (*packed, *stored_packed) for word in name.split(".")}
    outermost = (next((word for word in name.split(".")[:-1][:2] if word not in in_packed), "") for name in dense)
    towers = set(filter(str.isidentifier, outermost))
    return sorted(dense) + sorted(rf"re:(.*\.)?{re.escape(tower)}\..*" for tower in towers)


def _quantization_config(group_size: int, ignore: list[str]) -> dict[str, Any]:
    weights = {
        "num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": group_size,
        "dynamic": False,
    }  # fmt: skip
    group = {"targets": ["Linear"], "format": "pack-quantized", "weights": weights, "input_activations": None}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ignore,
    }


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """Returns the config with this dtype wherever it states one, since the scales must not be rounded again."""
    nested = {key: _with_dtype(value, dtype) for key, value in config.items() if isinstance(value, dict)}
    return config | nested | {key: dtype for key in ("dtype", "torch_dtype") if config.get(key)}
