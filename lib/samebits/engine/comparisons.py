"""The comparisons of `samebits parity`. One side is fed the other's values, so that no error is counted twice."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from samebits.core.verdict import Outcome, Status
from samebits.engine.client import Folder, Probes, install_bundle, probes
from samebits.models.parity.judging import judge_bytes
from samebits.models.parity.matching import hold_against
from samebits.models.parity.reference import Reference, Script
from samebits.models.parity.trace import Trace


def graph_sizes(script: Script) -> list[int]:
    """Returns the token counts of the script's steps, so that graphs of those sizes need no padding."""
    return sorted({len(script.requests), sum(len(request) - script.decoded for request in script.requests)})


@dataclass(frozen=True)
class Comparisons:
    llm: Any
    script: Script

    def run(self, **options: Any) -> Probes:
        """Runs the script under probes. The engine reads the script's tokens, whatever it samples."""
        from vllm import SamplingParams

        requests, decoded = self.script.requests, self.script.decoded
        prompts = [{"prompt_token_ids": list(request[: len(request) - decoded])} for request in requests]
        sampling = SamplingParams(temperature=0, max_tokens=decoded + 1, ignore_eos=True, detokenize=False)
        with probes(self.llm, tokens=requests, **options) as probed:
            self.llm.generate(prompts, sampling, use_tqdm=False)
        return probed

    def with_reference(self, reference: Reference) -> list[Outcome]:
        sample = Comparisons(self.llm, Script([self.script.requests[0][:2]], decoded=0)).run().trace
        return hold_against("engine against transformers", reference, sample, lambda feed: self.run(feed=feed).trace)

    def with_trace(self, group: str, expected: Trace) -> list[Outcome]:
        """Demands the bytes of an earlier run of the script, by this engine or another."""
        return judge_bytes(group, self.run(feed=expected).trace, expected)

    def with_itself(self) -> list[Outcome]:
        return self.with_trace("run against run", self.run().trace)

    def with_unfused(self) -> list[Outcome]:
        return self.with_trace("fused against unfused", self.run(plain=True).trace)

    def with_graphs(self) -> list[Outcome]:
        group, replayed = "graphs against eager", self.run(graphs=True)
        outcomes = judge_bytes(group, replayed.trace, self.run(feed=replayed.trace).trace)
        steps = {"steps": replayed.steps, "replayed_steps": replayed.replayed_steps}
        if replayed.replayed_steps < replayed.steps:
            message = f"only {replayed.replayed_steps} of {replayed.steps} steps ran from a graph"
            return [*outcomes, Outcome(group, "replay", Status.NOT_RUN, message, facts=steps)]
        return [*outcomes, Outcome(group, "replay", Status.PASS, facts=steps)]

    def with_twin(self, bundle: Folder, allow_diagnostic: bool = False) -> list[Outcome]:
        """Holds the packed engine against its dense twin. The bundle stays installed afterwards."""
        group, twin = "packed against dense twin", self.run(twin=bundle, allow_diagnostic=allow_diagnostic).trace
        installed = install_bundle(self.llm, bundle, allow_diagnostic=allow_diagnostic)
        outcomes = self.with_trace(group, twin)
        return [*outcomes, Outcome(group, "install", Status.PASS, facts=installed)]
