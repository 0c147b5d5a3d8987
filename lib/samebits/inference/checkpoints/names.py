"""Matches the names in a quantization config against modules."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable, Iterable, Sequence

Names = Sequence[str]  # all that one module is called
_MIXTRAL_NAMES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_TOWERS = "vision_tower|vision_model|visual|audio_tower|multi_modal_projector"
# A config names modules as its writer's release of transformers did in memory, which is often not as they are stored.
_RENAMINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"^language_model\.model\.|^model\.(?=layers\.|embed_tokens$)", "model.language_model."),
        (r"^model\.language_model\.", "language_model.model."),
        (r"^language_model\.(?=lm_head$)", ""),
        (rf"^(?=(?:{_TOWERS})\.)", "model."),
        (rf"^model\.(?=(?:{_TOWERS})\.)", ""),
        (r"\.block_sparse_moe\.", ".mlp."),
        (r"(?<=experts)\.\d+\.\w+$", ""),
    )
]


def with_llama_names(name: str) -> str:
    """Returns the name with an expert's w1, w3 and w2 as gate_proj, up_proj and down_proj."""
    return re.sub(r"(?<=\d\.)w[123]\b", lambda found: _MIXTRAL_NAMES[found[0]], name)


def aliases(module: str, *others: str) -> list[str]:
    """Returns the names by which a config may call a module, beginning with the given ones."""
    names = [module, *others, with_llama_names(module)]
    names += [pattern.sub(new, name, count=1) for name in dict.fromkeys(names) for pattern, new in _RENAMINGS]
    return list(dict.fromkeys(names))


def is_outside_the_language_model(module: str) -> bool:
    return re.search(rf"{_TOWERS}|vision|audio|speech|(?:^|[._])mtp", module) is not None


def targeted_by(entries: Iterable[str]) -> Callable[[Names], str | None]:
    """Returns a function that finds the entry for a module as compressed-tensors does: a name, else a `re:` pattern."""
    plain = set(entries)
    patterns = {entry: re.compile(entry[3:]) for entry in sorted(plain) if entry.startswith("re:")}

    def find(names: Names) -> str | None:
        by_pattern = (entry for name in names for entry, pattern in patterns.items() if pattern.match(name))
        return next((name for name in names if name in plain), None) or next(by_pattern, None)

    return find


def listed_in(entries: Iterable[str]) -> Callable[[Names], bool]:
    """Returns a test of whether an entry is a run of whole words in a module's name, or a glob that fits it."""
    plain = {entry.strip(".") for entry in entries}
    globs = re.compile("|".join(fnmatch.translate(entry) for entry in plain if "*" in entry) or "(?!)")

    def is_listed(name: str) -> bool:
        words = name.split(".")
        runs = (".".join(words[start:end]) for end in range(len(words), 0, -1) for start in range(end))
        return bool(globs.match(name)) or not plain.isdisjoint(runs)

    return lambda names: bool(plain) and any(map(is_listed, names))
