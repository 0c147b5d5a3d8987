"""Which vLLM is installed, and the environment that it runs in. Nothing heavy is imported here."""

from __future__ import annotations

from importlib import metadata

WORKING_RELEASE = "0.36"  # the one whose interfaces samebits calls

_PRIVATE = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
# The official wheel is built for CUDA. On a CPU, its Triton kernels run in the interpreter.
_ON_THE_CPU = {"VLLM_TARGET_DEVICE": "cpu", "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}


def environment_for(device: str) -> dict[str, str]:
    """Returns the variables that vLLM needs. They must be set before Triton or vLLM is imported."""
    return _PRIVATE | (_ON_THE_CPU if device == "cpu" else {})


def installed_version() -> str | None:
    return next((package.version for package in metadata.distributions(name="vllm")), None)


def why_unusable() -> str | None:
    """Returns why nothing of vLLM can be tried. Any release is, and `vllm_interface` says what has moved in it."""
    return None if installed_version() else "vLLM is not installed: samebits' `vllm` extra installs it"
