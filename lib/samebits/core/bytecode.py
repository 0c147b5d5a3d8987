"""Lets a run's processes share their bytecode, where the libraries were installed without any.

That is usual with uv and in containers. Each process would then spend longer on compiling than on importing.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path

from samebits.core.scratch import scratch_folder
from samebits.core.workers import Worker

_SECONDS_TO_COMPILE = 120
_SELDOM_IMPORTED = r"/(tests?|testing/_internal)/|/modeling_(?!utils)|/modular_"


@contextmanager
def shared_bytecode() -> Iterator[None]:
    """If torch has no bytecode and may not get any, children keep theirs in a folder that lasts for the block."""
    spec = find_spec("torch")
    with ExitStack() as stack:
        if spec and spec.origin and spec.cached and not os.path.exists(spec.cached) and not _may_write(spec.origin):
            folder = stack.enter_context(scratch_folder())
            for name, value in {"PYTHONPYCACHEPREFIX": str(folder), "PYTHONDONTWRITEBYTECODE": ""}.items():
                stack.callback(_set_variable, name, os.environ.get(name))
                _set_variable(name, value)
        yield


def _may_write(module: str) -> bool:
    return not sys.dont_write_bytecode and os.access(Path(module).parent, os.W_OK)


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        del os.environ[name]
    else:
        os.environ[name] = value


def compile_ahead(packages: Sequence[str], processes: int) -> None:
    """Compiles what lacks bytecode in these packages. Processes that start together would each compile it."""
    folders = [folder for spec in map(find_spec, packages) if spec for folder in spec.submodule_search_locations or ()]
    if not os.environ.get("PYTHONDONTWRITEBYTECODE"):
        arguments = ["-m", "compileall", "-qq", f"-j{processes}", "-x", _SELDOM_IMPORTED, *folders]
        with Worker(lambda _: arguments, _SECONDS_TO_COMPILE) as compiler:
            compiler.wait()
