"""vLLM's Qwen4Exp n-gram layer on its own, with its table on the device, in pinned memory or on disk."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import safetensors
import torch

from samebits.core.files.tensor_files import tensor_files
from samebits.engine.launch import import_vllm
from samebits.inference.table.config import NGramConfig
from samebits.inference.table.samples import sample_config

STORAGES = {"device": {"cpu_offload": False}, "pinned": {"cpu_offload": True}, "disk": {"disk_offload": True}}
_IDS_AT_ONCE = 1 << 14


@cache
def _config(storage: str) -> Any:
    from vllm.config import EngramConfig, VllmConfig

    config = VllmConfig()
    config.engram_config = EngramConfig(**STORAGES[storage])  # its own check would want a whole model
    return config


@contextmanager
def _as_in_an_engine(storage: str, device: torch.device) -> Iterator[None]:
    import_vllm(device.type)
    from vllm import distributed
    from vllm.config import set_current_vllm_config

    with set_current_vllm_config(_config(storage)):
        if not distributed.model_parallel_is_initialized():
            handle, store = tempfile.mkstemp(prefix="samebits-")  # torch removes it with the group
            os.close(handle)
            distributed.init_distributed_environment(1, 0, f"file://{store}", 0, "gloo")
            distributed.initialize_model_parallel()
        with device:
            yield


def build_layer(config: NGramConfig, storage: str, device: torch.device, width: int = 16, most_tokens: int = 1) -> Any:
    """Returns vLLM's layer with no table loaded. With disk storage, that allocates nothing."""
    with _as_in_an_engine(storage, device):
        from vllm.models.qwen4_exp.nvidia.ngram_embedding import Qwen4ExpNGramEmbedding

        settings = SimpleNamespace(**vars(config), ple_embedding_dtype="float8_e4m3fn")
        return Qwen4ExpNGramEmbedding(
            settings, config.heads * width, config.layer, most_tokens,
            data_parallel_rank=0, prefix="ple", params_dtype=torch.bfloat16,
        )  # fmt: skip


def _stored(folder: Path, prefix: str) -> dict[str, torch.Tensor]:
    """Returns the table's tensors as vLLM's loader would: named from the layer, and as views of the mapped files."""
    tensors: dict[str, torch.Tensor] = {}
    for path in tensor_files(folder):
        with safetensors.safe_open(path, "pt") as file:
            names = [name for name in file.keys() if name.startswith(f"{prefix}.")]  # noqa: SIM118
            tensors |= {f"ngram_embedding{name.removeprefix(prefix)}": file.get_tensor(name) for name in names}
    return tensors


def _load(layer: Any, tensors: dict[str, torch.Tensor]) -> None:
    layer.split_ngram_parts = sum(re.search(r"shard_\d+\.weight$", name) is not None for name in tensors)
    layer.load_weights(tensors.items())
    layer.ngram_embedding.bind_file_shards()


class WholeLayer:
    """Runs hash, lookup and scale as the engine does, from (tokens, starts, context) to [tokens, heads * width]."""

    def __init__(
        self, config: NGramConfig, folder: Path, prefix: str, storage: str, device: torch.device, most_tokens: int
    ) -> None:
        from breakable_cuda_graphs import no_graph

        tensors = _stored(folder, prefix)
        self.layer = build_layer(
            config, storage, device, tensors["ngram_embedding.shard_0.weight"].shape[1], most_tokens
        )
        _load(self.layer, tensors)
        # The engine stages rows from disk before a step, outside its graph and its compiled code.
        self._stage = torch.compiler.disable(no_graph(self._stage_from_disk)) if storage == "disk" else None

    def _stage_from_disk(self, *batch: torch.Tensor) -> None:
        from vllm.models.qwen4_exp.nvidia.ngram_embedding import stage_host_rows

        stage_host_rows([(self.layer, self.layer.ngram_embedding)], *batch)

    def stage(self, *batch: torch.Tensor) -> None:
        (self._stage or self.layer.start_prefetch)(*batch)

    def staged(self, *batch: torch.Tensor) -> torch.Tensor:
        """Returns the rows that `stage` fetched, without dequantizing them."""
        return self.layer(None, *batch)

    def rows(self, *batch: torch.Tensor) -> torch.Tensor:
        self.stage(*batch)
        return self.staged(*batch)

    def __call__(self, *batch: torch.Tensor) -> torch.Tensor:
        return self.layer.ngram_embedding.dequantize(self.rows(*batch), torch.bfloat16)


def open_table(storage: str, folder: Path, prefix: str, device: torch.device) -> Callable[[torch.Tensor], torch.Tensor]:
    """Returns a lookup in the layer's table alone, which may have any size, for the `fp8_lookup` contract."""
    tensors, layer = _stored(folder, prefix), build_layer(sample_config(base=2), storage, device)
    shards = [tensor for name, tensor in tensors.items() if "shard_" in name]
    with _as_in_an_engine(storage, device):
        table = layer.ngram_embedding = type(layer.ngram_embedding)(
            sum(map(len, shards)), shards[0].shape[1], params_dtype=torch.bfloat16, padding_size=1, prefix="table",
            embedding_method=layer.ngram_embedding.embedding_method, max_total_tokens=_IDS_AT_ONCE,
        )  # fmt: skip
    _load(layer, tensors)

    def stored_rows(ids: torch.Tensor) -> torch.Tensor:
        if storage == "device":
            return table(ids).flatten(1)
        if storage == "pinned":
            table.start_prefetch(ids)
            return table.finalize_prefetch(len(ids))
        table.copy_ids_to_host(ids)
        if ids.is_cuda:
            torch.cuda.current_stream().synchronize()
        table.stage_rows(len(ids))
        return table.staged_rows(len(ids))

    def lookup(ids: torch.Tensor) -> torch.Tensor:
        parts = ids.reshape(-1, 1).contiguous().split(_IDS_AT_ONCE)
        rows = torch.cat([table.dequantize(stored_rows(part), torch.bfloat16) for part in parts])
        return rows.view(*ids.shape, shards[0].shape[1])

    return lookup
