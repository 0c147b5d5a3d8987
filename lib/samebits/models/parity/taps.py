"""Hooks on a decoder's sites. They have the same names in transformers and in vLLM, whatever either has fused."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from samebits.models.parity import structure
from samebits.models.parity.routing import tapped_mixture

LOGITS = "logits"
# Is called with a site's name, its tensor in token-major order, and the number of tokens. It may change the tensor.
Visit = Callable[[str, torch.Tensor, int], None]

_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_ATTENDED = f"{structure.ATTENTION}.attention"
_LAID_OUT_FREELY = "query_key_value"  # each side orders its heads in its own way


def first_site(loops: int) -> str:
    return "loop_0." * (loops > 1) + "layers.0.input"


def is_attention(site: str) -> bool:
    return site.endswith(_ATTENDED)


def layer_of(site: str) -> str:
    """Returns a site's layer, such as `loop_1.layers.3`. Sites after the last layer give `output`."""
    found = re.match(r"(loop_\d+\.)?(layers\.\d+)?", site)
    assert found
    return (found[1] or "") + (found[2] or "output")


@contextmanager
def tapped(model: nn.Module, visit: Visit, loops: int) -> Iterator[None]:
    """Calls `visit` at every site while the block runs."""
    layers, norm = structure.find_stack(model)
    with ExitStack() as hooks:
        taps = _Taps(visit, loops, hooks, _FUSED | getattr(model, "packed_modules_mapping", {}))
        hooks.callback(model.register_forward_pre_hook(taps.begin).remove)
        for number, layer in enumerate(layers):
            taps.on_layer(f"layers.{number}.", layer)
        if norm is not None:
            taps.on_norm("norm", norm, lambda: "norm.input")
            hooks.callback(norm.register_forward_hook(taps.end_loop).remove)
        yield


class _Stream:
    """Tells which of a layer's modules read the residual stream, from the order in which they run.

    The first one reads the layer's input. If that is a norm, so is the one that opens the second half of the layer.
    """

    def __init__(self, prefix: str, norms: int) -> None:
        self._prefix, self._before_mlp = prefix, {2: 2, 4: 3}.get(norms)
        self.begin()

    def begin(self, *_: object) -> None:
        self._has_begun, self._norms = False, 0

    def read_by_projection(self) -> str | None:
        is_first, self._has_begun = not self._has_begun, True
        return self._prefix + "input" if is_first else None

    def read_by_norm(self) -> str | None:
        if site := self.read_by_projection():
            self._norms = 1
        elif self._norms:
            self._norms += 1
            site = self._prefix + "residual" if self._norms == self._before_mlp else None
        return site


class _Taps:
    def __init__(self, visit: Visit, loops: int, hooks: ExitStack, fused: Mapping[str, Sequence[str]]) -> None:
        self._visit, self._looped, self._hooks, self._fused = visit, loops > 1, hooks, fused
        self._visits: Counter[str] = Counter()
        self._loop = self._tokens = 0

    def begin(self, *_: object) -> None:
        self._loop = 0

    def end_loop(self, *_: object) -> None:
        self._loop += 1

    def on_layer(self, prefix: str, layer: nn.Module) -> None:
        stream = _Stream(prefix, sum(map(structure.is_norm, layer.children())))
        self._before(layer, stream.begin)
        self._before(layer, lambda *_: self._visits.clear())
        by_owner: dict[str, dict[str, nn.Module]] = {}
        for name, module in structure.members_of(layer):
            owner, _, member = name.rpartition(".")
            if structure.is_norm(module):
                self.on_norm(prefix + name, module, (lambda: None) if owner else stream.read_by_norm)
            elif structure.widths(module):
                by_owner.setdefault(owner, {})[member] = module
        for owner, projections in by_owner.items():
            self._on_projections(f"{prefix}{owner}." if owner else prefix, projections, stream)
        if mixture := structure.find_mixture(layer):
            self._hooks.enter_context(tapped_mixture(mixture, lambda site, tensor: self._at(prefix + site, tensor)))

    def _on_projections(self, prefix: str, projections: dict[str, nn.Module], stream: _Stream) -> None:
        """Hooks the projections of one module, and what the last of them reads."""
        widths = {name: structure.widths(module) or (0, 0) for name, module in projections.items()}
        closing = structure.closing_projection(widths)
        inner = prefix + ("attention" if prefix.endswith(f".{structure.ATTENTION}.") else "activation")
        for name, module in projections.items():
            site = inner if name == closing else None
            self._before(module, lambda _, given, site=site: self._at(stream.read_by_projection() or site, *given[:1]))
            if name != _LAID_OUT_FREELY and widths[name][1] > 1:  # a single channel has no root mean square
                parts = self._parts(name, module, widths[name][1], widths[closing or name][0])
                self._hooks.callback(module.register_forward_hook(partial(self._projected, prefix, parts)).remove)

    def _parts(self, name: str, module: nn.Module, width: int, queries: int) -> dict[str, int]:
        """Returns the projections that are fused in a module, with their widths."""
        names = self._fused.get(name, ())
        if len(sizes := getattr(module, "output_sizes", ())) == len(names) > 1 and sum(sizes) == width:
            return dict(zip(names, sizes, strict=True))
        guessed = {"qkv_proj": [queries, *[(width - queries) // 2] * 2], "gate_up_proj": [width // 2] * 2}.get(name)
        return dict(zip(_FUSED[name], guessed, strict=True)) if guessed and sum(guessed) == width else {name: width}

    def on_norm(self, site: str, norm: nn.Module, stream_read: Callable[[], str | None]) -> None:
        """Hooks a norm's output and, if `stream_read` names it, the residual stream that the norm reads.

        A fused norm takes the residual as a second argument and returns the sum, so there the stream is an output.
        """
        stream = None

        def before(_: nn.Module, given: tuple[Any, ...]) -> None:
            nonlocal stream
            stream = stream_read()
            if len(given) == 1 or given[1] is None:
                self._at(stream, given[0])

        def after(_: nn.Module, given: tuple[Any, ...], output: Any) -> None:
            if isinstance(output, tuple):
                output, residual = output
                self._at(stream, residual)
            heads_first = given[0].ndim == 4 and given[0].stride(1) < given[0].stride(2)
            self._at(site, output.transpose(1, 2) if heads_first else output)

        self._before(norm, before)
        self._hooks.callback(norm.register_forward_hook(after).remove)

    def _before(self, module: nn.Module, hook: Callable[..., None]) -> None:
        self._hooks.callback(module.register_forward_pre_hook(hook, prepend=True).remove)

    def _projected(self, prefix: str, parts: dict[str, int], _: nn.Module, given: object, output: Any) -> None:
        output = output[0] if isinstance(output, tuple) else output
        if output.numel() == self._tokens * sum(parts.values()):  # some see only a step's prompts, or the cache
            for name, part in zip(parts, output.split(list(parts.values()), dim=-1), strict=True):
                self._at(prefix + name, part)

    def _at(self, site: str | None, tensor: object = None) -> None:
        # A kernel that also quantizes hands on something else than a tensor, and so has no site.
        if site is None or not isinstance(tensor, torch.Tensor):
            return
        if site == "layers.0.input":
            self._tokens = tensor.numel() // tensor.shape[-1]
        if not self._tokens or tensor.numel() % self._tokens:
            return
        self._visits[site] += 1
        if self._visits[site] > 1:  # one module may serve twice, as for queries and for keys
            site += f"_{self._visits[site]}"
        self._visit(f"loop_{self._loop}.{site}" if self._looped else site, tensor, self._tokens)
