"""Where the shipped suites and fixtures lie."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds both folders inside the package; a checkout holds them beside lib/.
_ROOT = PACKAGE if (PACKAGE / "suites").is_dir() else PACKAGE.parents[1]
SUITES = _ROOT / "suites"
FIXTURES = _ROOT / "fixtures"
