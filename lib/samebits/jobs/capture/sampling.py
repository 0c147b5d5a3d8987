"""Samples continuations from the target, and records what it thought of each token."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from samebits.core.bits.elements import dtype_name
from samebits.core.bits.seeded import Seeded
from samebits.core.errors import InputError
from samebits.core.files.prompts import Prompt
from samebits.jobs.capture.records import (
    TAP_WINDOW,
    CaptureManifest,
    SequenceData,
    SequenceInfo,
    Target,
    tapped_positions,
    tokens_digest,
)
from samebits.models.pretrained import Pretrained


@dataclass(frozen=True)
class Sampler:
    target: Pretrained
    temperature: float
    seed: int
    max_new_tokens: int
    top_ids: int
    tap_layers: tuple[int, ...] = ()

    def manifest(self) -> CaptureManifest:
        model = self.target.model
        layers = model.config.get_text_config().num_hidden_layers
        if any(not 0 <= layer <= layers for layer in self.tap_layers):
            raise InputError(f"taps must be from 0 (the embeddings) to {layers}, not {list(self.tap_layers)}")
        target = Target(
            name=self.target.name, revision=getattr(model.config, "_commit_hash", None), dtype=dtype_name(model.dtype),
            vocab_size=self.target.vocab_size, tokenizer=self.target.tokenizer_digest,
        )  # fmt: skip
        return CaptureManifest(
            target=target, temperature=self.temperature, seed=self.seed, tap_layers=self.tap_layers,
            top_ids=min(self.top_ids, target.vocab_size), shards=(),
        )  # fmt: skip

    def tokenize(self, prompt: Prompt, chat: bool) -> list[int]:
        tokenizer, text = self.target.tokenizer, prompt.text
        if chat:
            if not tokenizer.chat_template:
                raise InputError(f"{self.target.name} has no chat template: leave out --chat")
            text = tokenizer.apply_chat_template(
                [{"role": "user", "content": text}], add_generation_prompt=True, tokenize=False
            )
        tokens, limit = tokenizer(text, add_special_tokens=not chat).input_ids, self.target.max_positions
        if not tokens:
            raise InputError(f"the prompt on line {prompt.line} has no tokens")
        if limit and len(tokens) + self.max_new_tokens > limit:
            raise InputError(
                f"the prompt on line {prompt.line} has {len(tokens):,} tokens, which with --max-new-tokens "
                f"{self.max_new_tokens} is more than the model's {limit:,} positions"
            )
        return tokens

    def sequences(
        self,
        prompts: Sequence[Prompt],
        tokens: Sequence[list[int]],
        batch_size: int,
        progress: Callable[[float, float], None],
    ) -> Iterator[tuple[SequenceInfo, SequenceData]]:
        """Yields the sequences, longest prompt first, so that padding is short and a lack of memory shows at once."""
        order = sorted(range(len(prompts)), key=lambda number: -len(tokens[number]))
        for done in range(0, len(order), batch_size):
            numbers = order[done : done + batch_size]

            def on_step(step: int, done: int = done, size: int = len(numbers)) -> None:
                progress(done + size * step / self.max_new_tokens, len(order))

            for number, data in zip(numbers, self._sample(numbers, [tokens[n] for n in numbers], on_step), strict=True):
                prompt = prompts[number]
                info = SequenceInfo(
                    id=number, split=prompt.split, family=prompt.family, sources=prompt.sources,
                    gen_start=len(tokens[number]), length=len(data.tokens), tokens_sha256=tokens_digest(data.tokens),
                )  # fmt: skip
                yield info, data

    @torch.inference_mode()
    def _sample(
        self, numbers: list[int], prompts: list[list[int]], on_step: Callable[[int], None]
    ) -> list[SequenceData]:
        model, longest = self.target.model, max(map(len, prompts))
        fed = torch.tensor([[-1] * (longest - len(prompt)) + prompt for prompt in prompts], device=model.device)
        fed, mask = fed.clamp(min=0), (fed >= 0).long()  # padded on the left, with token 0
        # Each sequence has its own stream, so its draws do not depend on its neighbours in the batch.
        streams = [Seeded("capture", self.seed, number) for number in numbers]
        draws = torch.stack([stream.integers(0, (1 << 53) - 1, (self.max_new_tokens,)) for stream in streams])
        uniforms, stops = draws.to(model.device).double() * 2.0**-53, self._stop_tokens().to(model.device)
        ended, lengths = torch.zeros_like(mask[:, 0], dtype=torch.bool), torch.zeros_like(mask[:, 0])
        cache, steps, taps = None, [], []
        for step in range(self.max_new_tokens):
            places = (mask.cumsum(dim=1) - 1).clamp(min=0)[:, -fed.shape[1] :]
            output, cache = self.target.read(
                fed, cache, 1, attention_mask=mask, position_ids=places, output_hidden_states=bool(self.tap_layers)
            )
            if self.tap_layers:
                states = [output.hidden_states[layer][:, -TAP_WINDOW:] for layer in self.tap_layers]
                taps.append(torch.stack(states, dim=2).bfloat16().cpu())
            steps.append(self._draw(output.logits[:, -1], uniforms[:, step]))
            fed, mask = steps[-1][0][:, None], F.pad(mask, (0, 1), value=1)
            lengths += ~ended
            ended |= torch.isin(fed[:, 0], stops)
            on_step(step + 1)
            if ended.all():
                break

        tokens, *figures = (torch.stack(column, dim=1).cpu() for column in zip(*steps, strict=True))
        all_taps, results = torch.cat(taps, dim=1) if taps else None, []
        for row, (prompt, length) in enumerate(zip(prompts, lengths.tolist(), strict=True)):
            parts = [torch.cat([torch.tensor(prompt), tokens[row, :length]]).int()]
            parts += [figure[row, :length].clone() for figure in figures]
            if all_taps is not None:
                positions = tapped_positions(len(prompt), len(prompt) + length)
                end = min(longest, TAP_WINDOW) + length - 1
                parts += [all_taps[row, end - len(positions) : end].clone(), torch.tensor(positions, dtype=torch.int32)]
            results.append(SequenceData(*parts))
        return results

    def _draw(self, logits: torch.Tensor, uniforms: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Returns a token for each row, and its figures. A generation config's top-k and penalties play no part."""
        logprobs = (logits.double() / self.temperature).log_softmax(dim=1)
        if logprobs.isnan().any():
            raise InputError(f"{self.target.name} gave logits that are not finite: try --dtype float32")
        probabilities = logprobs.exp()
        running = (probabilities * 2.0**60).long().cumsum(dim=1)  # a floating scan on a GPU may differ between runs
        ticket = (uniforms[:, None] * running[:, -1:]).long().minimum(running[:, -1:] - 1)
        tokens = torch.searchsorted(running, ticket, right=True)
        top_logprobs, top_ids = logprobs.topk(min(self.top_ids, logits.shape[1]), dim=1)
        residuals = probabilities.scatter(1, top_ids, 0).sum(dim=1)
        drawn_logprobs = logprobs.gather(1, tokens)[:, 0].float()
        return tokens[:, 0], drawn_logprobs, top_ids.int(), top_logprobs.float(), residuals.float()

    def _stop_tokens(self) -> torch.Tensor:
        listed = self.target.model.generation_config.eos_token_id
        stops = [*(listed if isinstance(listed, list) else [listed]), self.target.tokenizer.eos_token_id]
        return torch.tensor([token for token in stops if token is not None], dtype=torch.int64)
