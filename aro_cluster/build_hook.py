"""Run by hatchling when aro is installed from source: it asks for the builds that the user already has.

OpenCV and Ultralytics each come under several names that hold the same files. A requirement cannot name
alternatives, and pip would write one build over another.
"""

import importlib.metadata
import site
import sys
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface


class InstalledBuilds(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        metadata["dependencies"] = self._adapted(self.config["dependencies"])
        metadata["optional-dependencies"] = {
            extra: self._adapted(requirements) for extra, requirements in self.config["extras"].items()
        }

    def _adapted(self, requirements: list[str]) -> list[str]:
        for usual, others in self.config["other-builds"].items():
            # Each build of Ultralytics brings its own of OpenCV, and only the plain one brings opencv-python.
            absent = "ultralytics" if "ultralytics" in others and _is_installed("opencv-python") else usual
            chosen = next(filter(_is_installed, [usual, *others]), absent)
            requirements = [each.replace(usual, chosen) for each in requirements]
        return requirements


def _is_installed(name: str) -> bool:
    """pip builds with the user's interpreter, but takes their packages off its path."""
    folders = site.getsitepackages()
    if sys.prefix == sys.base_prefix:
        folders.append(site.getusersitepackages())
    return any(importlib.metadata.distributions(name=name, path=folders))
