"""vLLM's norms, activations, rotary embedding, quantizers and logit filters."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from samebits import contracts
from samebits.engine.launch import import_vllm
from samebits.harness.adapter import Adapter, UpstreamFailure
from samebits.harness.scenario import Function

Tensor = torch.Tensor


def _ops() -> Any:
    import_vllm("cuda")
    from vllm import _custom_ops

    return _custom_ops


def normalize(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    _ops().rms_norm(y := x.new_empty(x.shape), x, weight, eps)
    return y


def add_and_normalize(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> None:
    _ops().fused_add_rms_norm(x, residual, weight, eps)


def activate(operation: str, gate: Tensor, up: Tensor) -> Tensor:
    _ops()  # registers the operations
    getattr(torch.ops._C, operation)(y := gate.new_empty(gate.shape), torch.cat([gate, up], dim=1).contiguous())
    return y


def rotate(is_neox: bool, x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor) -> None:
    """The last heads are keys, as in a fused projection. Their number divides that of the queries."""
    heads = x.shape[1]
    key_heads = heads // 2 if heads % 2 == 0 else min(1, heads - 1)
    query, key = x.tensor_split([heads - key_heads], dim=1)
    table = torch.cat([cos, sin], dim=1).contiguous()
    _ops().rotary_embedding(positions, query, key if key_heads else None, x.shape[2], table, is_neox)


def to_fp8(by_row: bool, x: Tensor) -> tuple[Tensor, Tensor]:
    values, scales = _ops().scaled_fp8_quant(x, use_per_token_if_dynamic=by_row)
    return values, scales.view(-1, 1)


def to_fp8_groups(in_powers_of_two: bool, x: Tensor) -> tuple[Tensor, Tensor]:
    _ops()
    from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8

    return per_token_group_quant_fp8(x, 128, use_ue8m0=in_powers_of_two)


def to_int8(x: Tensor) -> tuple[Tensor, Tensor]:
    return _ops().scaled_int8_quant(x)[:2]


def keep(function: str, logits: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """As in the engine, a filter that no row uses is given as None."""
    import_vllm(logits.device.type)
    from vllm.v1.sample.ops import topk_topp_sampler

    uses_k, uses_p = (top_k < logits.shape[1]).any(), (top_p < 1).any()
    return getattr(topk_topp_sampler, function)(logits, top_k if uses_k else None, top_p if uses_p else None)


def _why_no_triton_filter(device: str) -> str | None:
    import_vllm(device)
    from vllm.v1.sample.ops.topk_topp_triton import is_supported

    return None if is_supported(vocab_size=2) else "vLLM does not use its Triton filter on this GPU"


_TAKES_NO_STRIDE = "it takes no stride for the last axis of {}, and does not check it"
_WRITES_PAST_A_VIEW = [
    UpstreamFailure(f"sliced-inputs/*-input0-{view}", "vllm==0.36.*", _TAKES_NO_STRIDE.format("x"))
    for view in ("every-second-column", "*transposed")
]
_MISREADS_POSITIONS = UpstreamFailure(
    "sliced-inputs/*-input1-every-second-column", "vllm==0.36.*", _TAKES_NO_STRIDE.format("positions")
)
_adapter = partial(Adapter, requires=["vllm"], devices=["cuda"])


def _kernel(contract: Function, kernel: Function, *known_failures: UpstreamFailure, **supports: Any) -> Adapter:
    return _adapter(contract, kernel, supports=supports, claims={"graph"}, known_failures=known_failures)


# A second dtype doubles the time, so one kernel of each kind gets float16 too.
_in_16_bits = partial(_kernel, dtypes=(torch.bfloat16, torch.float16))

rms_norm = _in_16_bits(contracts.rms_norm, normalize)
fused_add_rms_norm = _in_16_bits(
    contracts.rms_norm, add_and_normalize, *_WRITES_PAST_A_VIEW, residual=True, mutates=(0, 1)
)

silu = _in_16_bits(contracts.gated_activation, partial(activate, "silu_and_mul"))
gelu = _kernel(contracts.gated_activation, partial(activate, "gelu_and_mul"), kind="gelu")
gelu_tanh = _kernel(contracts.gated_activation, partial(activate, "gelu_tanh_and_mul"), kind="gelu-tanh")

_OF_ROTARY = [*_WRITES_PAST_A_VIEW, _MISREADS_POSITIONS]
rotary_halves = _in_16_bits(contracts.rotary, partial(rotate, True), *_OF_ROTARY, mutates=(0,))
rotary_adjacent = _kernel(contracts.rotary, partial(rotate, False), *_OF_ROTARY, pairs="adjacent", mutates=(0,))

_groups = partial(_kernel, contracts.quantize, multiple_of={"K": 128})
fp8_tensor_quantizer = _kernel(contracts.quantize, partial(to_fp8, False), to="fp8-tensor")
fp8_row_quantizer = _in_16_bits(contracts.quantize, partial(to_fp8, True), to="fp8-row")
fp8_group_quantizer = _groups(partial(to_fp8_groups, False))
fp8_group_ue8m0_quantizer = _groups(partial(to_fp8_groups, True), scale="ceil")
int8_quantizer = _kernel(contracts.quantize, to_int8, to="int8-row")

_filter = partial(_adapter, contracts.logit_filter, supports={"mutates": (0,)})
torch_top_k_top_p = _filter(partial(keep, "apply_top_k_top_p_pytorch"))
# Only a vocabulary of one token takes another path than Triton's.
triton_top_k_top_p = _filter(partial(keep, "apply_top_k_top_p"), obstacle=_why_no_triton_filter)
