"""The child process of `samebits parity`, so that an engine's crash, hang or noise stays out of the command."""

from __future__ import annotations

import json
import pydoc_data.topics
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from samebits.core.bits.seeded import Seeded
from samebits.core.errors import DamagedData, InputError
from samebits.core.files.model_files import ModelFiles, open_model
from samebits.core.files.prompts import read_prompts
from samebits.core.machine.identity import describe_process
from samebits.core.machine.vllm_interface import why_moved
from samebits.core.verdict import Outcome, Status
from samebits.core.workers import Reporter
from samebits.engine import inability
from samebits.engine.client import call
from samebits.engine.comparisons import Comparisons, graph_sizes
from samebits.engine.launch import running_engine
from samebits.inference.checkpoints.configs import quantization_settings
from samebits.models.parity.activations import NoReference
from samebits.models.parity.quantizing import CACHE_GRIDS
from samebits.models.parity.reference import Script, run_reference
from samebits.models.pretrained import DTYPES, load_tokenizer

_DECODED, _MOST_REQUESTS = 4, 8


@dataclass(frozen=True)
class ParityRequest:
    """The arguments of `samebits parity`."""

    model: str
    device: str | None
    against: list[str]
    dtype: str
    tokens: int
    prompts: str | None
    bundle: str | None
    allow_diagnostic: bool
    engine_arguments: dict[str, Any]


def script_for(model: ModelFiles, tokens: int, prompts: str | None) -> Script:
    """Returns the requests to run.

    Without `prompts` there are two of unequal length.
    """
    if prompts is not None:
        if not _has_tokenizer(model):
            raise InputError(f"{model.name} has no tokenizer, so it cannot take --prompts")
        listed, tokenizer = read_prompts(Path(prompts)), load_tokenizer(str(model.folder))
        if len(listed) > _MOST_REQUESTS:
            raise InputError(f"{prompts} has {len(listed):,} prompts, and parity takes at most {_MOST_REQUESTS}")
        requests = [tokenizer(prompt.text).input_ids[:tokens] for prompt in listed]
        if not all(requests):
            raise InputError(f"a prompt of {prompts} has no tokens")
        return Script(requests, min(_DECODED, min(map(len, requests)) - 1))
    short = max(_DECODED + 1, min(tokens // 3, 21))
    ids = sample_tokens(model, tokens + short)
    return Script([ids[:tokens], ids[-short:]], _DECODED)


def sample_tokens(model: ModelFiles, count: int) -> list[int]:
    """Returns about `count` tokens or more: prose from Python's manual, or seeded ids if there is no tokenizer."""
    if not _has_tokenizer(model):
        return Seeded("parity").integers(0, text_config(model).get("vocab_size", 256) - 1, (count,)).tolist()
    text = " ".join(" ".join(pydoc_data.topics.topics.values()).split())[: 16 * count]
    return load_tokenizer(str(model.folder))(text, verbose=False).input_ids


def _has_tokenizer(model: ModelFiles) -> bool:
    return any(model.folder.glob("tokenizer*"))


def run(request: ParityRequest, reporter: Reporter) -> Iterator[Outcome]:
    model, device = open_model(request.model), str(request.device)
    script = script_for(model, request.tokens, request.prompts)
    longest, limit = max(map(len, script.requests)), text_config(model).get("max_position_embeddings")
    if type(limit) is int and longest >= limit:
        raise InputError(f"{model.name} takes {limit} positions, so --tokens must be less than that")
    dtype = request.dtype if request.dtype != "auto" else stated_dtype(model)

    reference = None
    if "transformers" in request.against:
        reporter.send("stage", stage="running transformers")
        fp8_cache = CACHE_GRIDS.get(str(request.engine_arguments.get("kv_cache_dtype")))
        try:
            reference = run_reference(model.folder, script, device, getattr(torch, dtype), fp8_cache=fp8_cache)
        except NoReference as lack:
            yield Outcome("engine against transformers", "reference", Status.NOT_RUN, str(lack))
            if request.against == ["transformers"]:
                return
        torch.cuda.empty_cache()
    reporter.send("stage", stage="starting the engine")
    total = sum(map(len, script.requests))
    arguments: dict[str, Any] = {
        "greedy": True, "dtype": dtype, "skip_tokenizer_init": True, "max_model_len": longest + 1,
        "max_num_batched_tokens": max(total, 64), "kv_cache_memory_bytes": cache_bytes(model, total, dtype),
        "graph_sizes": graph_sizes(script) if "graphs" in request.against else (),
    }  # fmt: skip
    with ExitStack() as stack:
        with inability.starting(bool(request.engine_arguments)):
            llm = stack.enter_context(running_engine(model.folder, device, **arguments | request.engine_arguments))
        stack.enter_context(inability.running())
        tokens = {"requests": list(map(len, script.requests)), "decoded": script.decoded}
        reporter.send("engine", facts=call(llm, "describe") | tokens)
        comparisons = Comparisons(llm, script)
        for against in request.against:
            reporter.send("stage", stage=f"comparing with {against}")
            if against == "transformers":
                yield from comparisons.with_reference(reference) if reference else ()
            elif against == "twin":
                yield from comparisons.with_twin(str(request.bundle), request.allow_diagnostic)
            else:
                yield from getattr(comparisons, f"with_{against}")()


def stated_dtype(model: ModelFiles) -> str:
    for config in (model.config, text_config(model)):
        if (stated := config.get("dtype") or config.get("torch_dtype")) in DTYPES[1:]:
            return str(stated)
    return "bfloat16" if quantization_settings(model.folder) else "float32"  # no quantized kernel takes float32


def text_config(model: ModelFiles) -> dict[str, Any]:
    nested = model.config.get("text_config")
    return nested if isinstance(nested, dict) else model.config


def cache_bytes(model: ModelFiles, tokens: int, dtype: str) -> int:
    """Returns a size for the key-value cache.

    Keys and values are each at most twice as wide as the hidden size, and blocks and warm-ups need some room to spare.
    """
    config = text_config(model)
    layers = config.get("num_hidden_layers", 64) * config.get("total_ut_steps", 1)
    per_token = 4 * layers * config.get("hidden_size", 8192) * getattr(torch, dtype).itemsize
    return max(1 << 27, per_token * (tokens + 128 * _MOST_REQUESTS))


def report(outcomes: Iterator[Outcome], events: Reporter) -> None:
    """Sends the outcomes as they come. An error that is not reported here ends the process, and that is a `fail`."""
    try:
        for outcome in outcomes:
            events.send("outcome", outcome=asdict(outcome))
    except (InputError, OSError) as refusal:
        events.send("refused", message=str(refusal))
    except DamagedData as damage:
        events.send("outcome", outcome=asdict(Outcome("bundle", "loads", Status.FAIL, str(damage))))
    except inability.CannotRun as reason:
        events.send("outcome", outcome=asdict(Outcome("engine", "runs the model", Status.NOT_RUN, str(reason))))
    except (torch.OutOfMemoryError, MemoryError) as shortage:
        events.send("outcome", outcome=asdict(Outcome("engine", "fits", Status.NOT_RUN, f"out of memory: {shortage}")))
    except Exception as error:
        if not (moved := why_moved(error)):
            raise
        events.send("outcome", outcome=asdict(Outcome("engine", "has the known interface", Status.NOT_RUN, moved)))
    events.send("finished", process=describe_process())


if __name__ == "__main__":
    reporter = Reporter(sys.argv[2])
    report(run(ParityRequest(**json.loads(sys.argv[1])), reporter), reporter)
