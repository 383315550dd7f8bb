"""The releases of Ray and Ultralytics that aro is tested with. It relies on the insides of both."""

import importlib.metadata
import importlib.util
import re
from pathlib import Path

from packaging.specifiers import SpecifierSet

from aro_datasets.errors import AroError, missing_extra

# As in pyproject.toml, which is not shipped to a cluster.
RAY = ">=2.61,<2.62"
ULTRALYTICS = ">=8.4.190,<8.5"


def require_ray(found: str) -> None:
    _require("Ray", found, RAY, "ray[tune,default]")


def require_ultralytics() -> None:
    """Reads its version without importing it, which takes seconds and changes the process."""
    spec = importlib.util.find_spec("ultralytics")
    if not (spec and spec.origin):
        raise missing_extra("ultralytics", "ultralytics", "--trainer ultralytics")
    # Two distributions may claim the same files, so their metadata can be wrong.
    stated = re.search(r'^__version__ = "(.+)"', Path(spec.origin).read_text("utf-8"), re.MULTILINE)
    if not stated:
        raise AroError(f"{spec.origin} hides the ultralytics package. Rename it.")
    plain = any(importlib.metadata.distributions(name="ultralytics"))
    _require("Ultralytics", stated[1], ULTRALYTICS, "ultralytics" if plain else "ultralytics-opencv-headless")


def _require(name: str, found: str, tested: str, distribution: str) -> None:
    if not SpecifierSet(tested).contains(found, prereleases=True):
        raise AroError(
            f'{name} {found} is installed, and aro needs {tested}. Run: pip install "{distribution}{tested}"'
        )
