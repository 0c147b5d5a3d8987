"""Imports the slow libraries once, and then runs commands and workers in forks of itself. See `commands.py`."""

import atexit
import os
import sys

from samebits import cli
from samebits.core.forks import serve_forks, take_requests
from samebits.core.workers import collect_garbage_rarely, exit_quickly

if len(sys.argv) == 1:
    collect_garbage_rarely()
    atexit.register(exit_quickly)  # or Triton lists what the server has frozen as leaked
    import transformers.models.auto.modeling_auto
    import transformers.models.llama.modeling_llama  # noqa: F401

    import samebits.contracts
    import samebits.jobs.run  # noqa: F401

    serve_forks(take_requests())

sys.path.insert(0, os.getcwd())  # as `python -m samebits` does
cli.main()
