"""What a receipt says about the machine and the code, with nothing that names a host or a person."""

from __future__ import annotations

import os
import platform
import re
import site
import sys
import sysconfig
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from samebits.core import paths
from samebits.core.files.hashing import file_digest, files_digest, listing_digest, on_all_cores
from samebits.core.machine.nvml import DriverError, Gpu

_LIBRARIES = re.compile(
    r"torch|triton|numpy|safetensors|transformers|vllm|fla.core|pytest(-benchmark)?|hypothesis|breakable.cuda.graphs"
    r"|liger.kernel|torchao|nvidia.(cublas|cudnn|cuda.runtime)(.cu\d+)?",
    re.IGNORECASE,
)
_SYSTEM_FOLDERS = ("/lib/", "/lib64/", "/usr/lib/", "/usr/lib64/", "/usr/local/cuda", "/usr/local/nvidia/")
_VERSIONED_INSTEAD = {"nvidia"}  # gigabytes of CUDA libraries, which their package versions identify


def describe_machine(device: str | None) -> dict[str, Any]:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    # Later entries of the path are shadowed by earlier ones.
    installed = {package.name: package for package in reversed(list(metadata.distributions()))}
    libraries = {name.lower(): one.version for name, one in installed.items() if _LIBRARIES.fullmatch(name or "")}
    return {
        "card": _describe_gpu(device) if device and device != "cpu" else None,
        "cuda": torch.version.cuda,
        "processor": processor[1] if processor else platform.machine(),
        "vector_instructions": torch.backends.cpu.get_cpu_capability(),
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "python": platform.python_version(),
        "libraries": dict(sorted((libraries | {"torch": str(torch.__version__)}).items())),
        "threads": torch.get_num_threads(),
        "cpu_affinity": sorted(os.sched_getaffinity(0)),
        "nice": os.getpriority(os.PRIO_PROCESS, 0),
    }


def _describe_gpu(device: str) -> dict[str, Any]:
    try:
        return Gpu(device).describe()
    except DriverError as error:
        return {"name": torch.cuda.get_device_name(device), "driver": f"unknown: {error}"}


def source_digests() -> dict[str, str]:
    """Returns digests of the library, the suites and the fixtures. A checkout and its wheel give the same."""
    shipped = {"suites": paths.SUITES, "fixtures": paths.FIXTURES}
    library = {name: path for name, path in _files(paths.PACKAGE).items() if name.partition("/")[0] not in shipped}
    return {"library": files_digest(library)} | {name: files_digest(_files(root)) for name, root in shipped.items()}


def _files(root: Path) -> dict[str, Path]:
    found = {path.relative_to(root).as_posix(): path for path in root.rglob("*") if path.is_file()}
    return {name: path for name, path in found.items() if not re.search(r"(^|/)(\.|__pycache__)", name)}


def loaded_extensions() -> list[str]:
    """Returns this process's shared libraries, less those of the system and of Python itself."""
    maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
    mapped = re.findall(r"^(?:\S+ +){5}(/.*\.so(?:\.[\d.]+)?)$", maps, re.M)
    ignored = (*_SYSTEM_FOLDERS, sysconfig.get_path("stdlib"), f"{sys.base_prefix}/lib/lib")
    return sorted({path for path in mapped if "-packages/" in path or not path.startswith(ignored)})


def extension_digests(files: Iterable[str]) -> dict[str, str]:
    """Returns one digest for each installed package's loaded libraries, and one for each library from elsewhere."""
    owners = {path: _owner(path) for path in map(Path, set(files)) if path.is_file()}
    wanted = [path for path, owner in owners.items() if owner not in _VERSIONED_INSTEAD]
    by_owner: dict[str, dict[str, str]] = {}
    for digest, path in sorted(zip(on_all_cores(file_digest, wanted), wanted, strict=True)):
        by_owner.setdefault(owners[path], {})[path.name] = digest
    return {owner: listing_digest(digests) for owner, digests in sorted(by_owner.items())}


def _owner(path: Path) -> str:
    roots = [Path(root).resolve() for root in (*site.getsitepackages(), site.getusersitepackages())]
    return next((path.relative_to(root).parts[0] for root in roots if path.is_relative_to(root)), path.name)


def peak_resident_bytes(pid: int | str = "self") -> int:
    mark = re.search(rb"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_bytes())
    return int(mark[1]) << 10 if mark else 0


def describe_process() -> dict[str, Any]:
    """Returns what a worker reports as it ends: its shared libraries and its peak memory."""
    return {
        "extensions": loaded_extensions(),
        "peak_resident_bytes": peak_resident_bytes(),
        "peak_card_bytes": torch.cuda.max_memory_reserved() if torch.cuda.is_initialized() else 0,
    }
