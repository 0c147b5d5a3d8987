"""One case of attention in the making: what every recipe fills in, and how that becomes a batch."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch

from samebits.contracts._attention.batch import LATENT_VALUE_SIZE, AttentionBatch, as_inputs
from samebits.contracts._attention.paging import Paging, Shape
from samebits.core.bits.seeded import Seeded
from samebits.harness.answers import Answer, CorrectlyRounded, OneOf
from samebits.harness.problem import Problem
from samebits.harness.scenario import Case

_FP8 = torch.float8_e4m3fn
LARGEST_FP8 = 448


class Draw:
    """One case in the making. `k` and `v` hold a row for each slot, as the cache stores it."""

    def __init__(self, problem: Problem, shape: Shape, bits: Seeded) -> None:
        self.problem, self.bits, self.paging = problem, bits, Paging(shape, problem.page, bits)
        self.dtype, self.size = problem.dtype, problem.D
        self.value_size = LATENT_VALUE_SIZE if problem.latent else problem.D
        self.q = torch.zeros(len(self.paging.request), shape.heads, self.size)
        self.k_shape = (len(self.paging.position), shape.kv_heads, self.size)
        self.k_scale = (0.5, 1.0, 2.0, 4.0)[int(bits.integers(0, 3, ()))] if problem.fp8 else 1.0
        self.v_scale = (0.375, 0.75, 1.0, 1.5)[int(bits.integers(0, 3, ()))] if problem.fp8 else 1.0
        self.softcap = (30.0, 50.0)[len(shape.lengths) % 2] if problem.softcap else None
        self.sinks: torch.Tensor | None = None
        self.key_factor = 1.0  # a power of two by which the stored keys are larger, and q or k_scale smaller

    def keys_beside(self, v: torch.Tensor) -> torch.Tensor:
        """Returns keys to be filled in. In a latent cache they are the values, so filling them in changes those."""
        return v if self.problem.latent else torch.zeros_like(v)

    def per_query_head(self, tensor: torch.Tensor) -> torch.Tensor:
        """Turns [T, Hkv, D] into float64 [T, H, Dv]."""
        return tensor[..., : self.value_size].double()[:, self.paging.kv_head]

    def sink_weights(self, top_score: torch.Tensor | float = 0.0) -> torch.Tensor:
        """Returns [1 or T, H, 1]: what each head's sink adds to the sum of the weights."""
        sinks = torch.tensor([-math.inf]) if self.sinks is None else self.sinks
        return (sinks.double()[None, :, None] - top_score).exp()

    def case(self, k: torch.Tensor, v: torch.Tensor, scale: float, answer: Answer) -> Case:
        paging, is_fp8 = self.paging, self.problem.fp8
        if self.key_factor != 1:
            k = k * self.key_factor
        k_cache, v_cache = (x.to(_FP8 if is_fp8 else self.dtype).unflatten(0, (paging.pages, -1)) for x in (k, v))
        q = self.q / self.k_scale / (1 if is_fp8 else self.key_factor)
        batch = AttentionBatch(
            q.to(self.dtype), k_cache, v_cache[..., : self.value_size],
            paging.table.int(), paging.query_starts.int(), paging.kv_lengths.int(),
            int(paging.query_lengths.max()), paging.max_kv_length, scale,
            paging.shape.window, self.softcap, self.sinks,
            torch.tensor(self.k_scale / self.key_factor) if is_fp8 else None,
            torch.tensor(self.v_scale) if is_fp8 else None,
        )  # fmt: skip
        return Case(as_inputs(batch), answer)

    def rounded(self, precise: torch.Tensor, hair: float, **options: Any) -> CorrectlyRounded:
        return CorrectlyRounded(precise, dtype=self.dtype, hair=hair, any_zero_sign=True, **options)

    def either_rounding(self, once: Answer, on_the_way: Answer) -> Answer:
        """A sink may be the top score, and then no weight is a power of two: every kernel rounds those."""
        if self.sinks is not None:
            return on_the_way
        return self.strict_or_loose("rounding", {"once": once, "on the way": on_the_way})

    def strict_or_loose(self, question: str, conventions: Mapping[str, Answer]) -> Answer:
        """Returns an answer that admits both conventions, or only the first if the kernel is to round once."""
        strict, _ = conventions.values()
        return OneOf(question, conventions, nested=True) if "on the way" in self.problem.roundings else strict

    def draw_sinks(self, choices: torch.Tensor) -> None:
        if self.problem.sinks and self.sinks is None:  # most models store them in bfloat16
            self.sinks = choices[self.bits.integers(0, len(choices) - 1, self.q.shape[1:2])].bfloat16().float()

    def any_mantissas(self, exponents: tuple[int, int]) -> torch.Tensor:
        """Returns a value for each element of the cache. Its rows are runs of one stream, which is quick to draw."""
        table = self.bits.floats((1 << 12,), self.dtype, exponents)
        if self.problem.fp8:
            table = table.clamp(-LARGEST_FP8, LARGEST_FP8).to(_FP8).to(self.dtype)
        rows = math.prod(self.k_shape[:2])
        stream = table[self.bits.words((4 * rows + self.size,), torch.int16).int().bitwise_and_(len(table) - 1)]
        return stream.unfold(0, self.size, 4).index_select(0, self.bits.permutation(rows)).view(self.k_shape)
