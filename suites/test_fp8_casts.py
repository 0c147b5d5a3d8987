"""Records how this stack casts every 16-bit value to FP8. Stacks disagree on overflow, so nothing may rely on it."""

import pytest
import torch

SOURCES = {"bf16": torch.bfloat16, "fp16": torch.float16}
# Each format, and the magnitude below which a value rounds to a finite code.
TARGETS = {"e4m3": (torch.float8_e4m3fn, 464), "e5m2": (torch.float8_e5m2, 61440)}


def cast_all(values, targets):
    return {(source, target): values[source].to(TARGETS[target][0]) for source in SOURCES for target in targets}


def compiled_targets(device):
    """Triton has no E4M3 before compute capability 8.9. The eager cast, which the frozen digest holds, works there."""
    lacks_e4m3 = device != "cpu" and torch.cuda.get_device_capability() < (8, 9)
    return ["e5m2"] if lacks_e4m3 else list(TARGETS)


@pytest.fixture(scope="module")
def casts(device):
    bits = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16, device=device)
    values = {source: bits.clone().view(dtype) for source, dtype in SOURCES.items()}
    return values, cast_all(values, TARGETS), torch.compile(cast_all, fullgraph=True)(values, compiled_targets(device))


def on_overflow(results):
    results = results.float()
    kinds = {"NaN": results.isnan(), "infinity": results.isinf(), "saturates": results.isfinite()}
    return " or ".join(kind for kind, where in kinds.items() if where.any())


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("source", SOURCES)
def test_frozen_cast_within_range(casts, source, target, record, frozen):
    values, eager, compiled = casts[0][source].float(), casts[1][source, target], casts[2].get((source, target))
    limit, finite = TARGETS[target][1], values.isfinite()
    within, beyond = values.abs() < limit, finite & (values.abs() > limit)
    record(eager_overflow=on_overflow(eager.float()[beyond]))
    if compiled is None:
        record(compiled_overflow="this GPU cannot compile the cast")
    else:
        differs = eager.view(torch.uint8) != compiled.view(torch.uint8)
        record(
            compiled_overflow=on_overflow(compiled.float()[beyond]),
            finite_values_where_eager_and_compiled_differ=int((differs & finite).sum()),
            of_those_within_range=int((differs & within).sum()),
        )
    frozen(f"cast {source} to {target} within range", eager.view(torch.uint8)[within])
