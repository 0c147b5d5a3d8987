"""Runs and probes a real vLLM engine. Importing this package does not import vLLM."""

from samebits.engine.client import Probes as Probes
from samebits.engine.client import install_bundle as install_bundle
from samebits.engine.client import probes as probes
from samebits.engine.launch import EXTENSION as EXTENSION
from samebits.engine.launch import running_engine as running_engine
from samebits.engine.vllm_capture import VllmCapture as VllmCapture
from samebits.models.parity.trace import Rows as Rows
