"""The folder of a bundle that is being written."""

from __future__ import annotations

import re

from samebits.core.files.new_folders import FolderKind
from samebits.inference.bundles.manifest import COMPONENT, MANIFEST

_BUNDLE = FolderKind("packing", MANIFEST, rf"{re.escape(COMPONENT)}|weights-\d{{5,}}\.safetensors")
require_free, claimed = _BUNDLE.require_free, _BUNDLE.claimed


def weights_file(number: int) -> str:
    return f"weights-{number:05}.safetensors"
