"""Whether the machine has a GPU at all, whatever its driver says."""

from pathlib import Path

_NVIDIA_VENDOR = "0x10de"
_DISPLAY_CLASS = "0x03"


def has_nvidia_device(root: Path = Path("/")) -> bool:
    # The bus shows a GPU whose driver is broken; /dev shows one where a sandbox hides the bus.
    return any((root / "dev").glob("nvidia[0-9]*")) or any(
        (slot / "vendor").read_text().strip() == _NVIDIA_VENDOR
        and (slot / "class").read_text().startswith(_DISPLAY_CLASS)
        for slot in (root / "sys/bus/pci/devices").glob("*")
    )
