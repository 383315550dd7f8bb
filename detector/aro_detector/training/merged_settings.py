"""Joins the flags, a settings file, a weights file and older defaults into the settings that choose a network."""

# ruff: noqa: PTH100, PTH110, PTH111, PTH112 (pathlib raises for an unknown ~user or an impossible name)

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from aro_datasets.storage.store import is_remote, read_location
from aro_detector.config.recipes import default_backbone
from aro_detector.config.settings import FORMER_DEFAULTS, NO_BACKBONE, options_of
from aro_detector.config.settings_file import predates_recipes, source_of
from aro_detector.families.architecture import model_names
from aro_detector.families.pretrained.names import hub_name, names_a_network, spelled


def merged_settings(
    written: Mapping[str, Any], file: Path | None, flags: Mapping[str, Any], former: bool = False
) -> dict[str, Any]:
    """The flags, over what is `written` in the file, over the network of the weights that they name.

    What none of them says has its former default, if the file is from before recipes or `former` is set.
    """
    flags = _spelled(flags, Path())
    merged = _still_valid(_spelled(written, file.parent if file else Path()), flags) | flags
    if merged.get("backbone") == "auto" and "weights" in merged:
        del merged["backbone"]
    defaults: dict[str, Any] = {"backbone": NO_BACKBONE} if written.get("backbone", "") is None else {}
    if former:
        defaults = FORMER_DEFAULTS
    elif predates_recipes(written) and ("model" not in merged or default_backbone(str(merged["model"]))):
        defaults = FORMER_DEFAULTS | ({"freeze": None} if "backbone" in flags else {})
    return defaults | _network_of_weights(merged) | merged


def _spelled(document: Mapping[str, Any], base: Path) -> dict[str, Any]:
    """Without nulls, and with one spelling for each network. A folder becomes absolute, taken from `base`."""
    result = {key: value for key, value in document.items() if value is not None}
    for key, own in {"model": model_names(), "backbone": (NO_BACKBONE, "auto")}.items():
        if isinstance(text := result.get(key), str) and text:
            name, place = spelled(text, own), base / os.path.expanduser(text)
            is_folder = name not in own and not hub_name(name) and (names_a_network(name) or os.path.isdir(place))
            result[key] = os.path.abspath(place) if is_folder else name
    return result


def _still_valid(written: dict[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """A file's settings, less those that belong to a start which the flags replace."""

    def replaced(key: str) -> bool:
        return key in written and flags.get(key, written[key]) != written[key]

    dropped = set()
    if replaced("model") and not all(default_backbone(str(each["model"])) for each in (written, flags)):
        dropped |= {"backbone", "freeze", "without"}
    if replaced("backbone"):
        dropped.add("freeze")
    if (source := source_of(written)).get("revision"):
        # The file's weights are then a run's copy of a download, which the revision can stand in for.
        copy = str(written.get("weights", ""))
        if dropped or "weights" in flags:
            written = written | {"source": source | {"revision": None}}
            dropped.add("weights")
        elif not (is_remote(copy) or os.path.exists(copy)):
            dropped.add("weights")
    return {key: value for key, value in written.items() if key not in dropped}


def _network_of_weights(settings: Mapping[str, Any]) -> dict[str, Any]:
    location = settings.get("weights")
    if not isinstance(location, str) or settings.keys() >= {"model", "without", "backbone", "freeze"}:
        return {}
    from aro_detector.training.weights import Weights  # It imports torch, which a search's driver can do without.

    options = options_of(Weights.from_bytes(read_location(location), location).architecture)
    if settings.get("model", options["model"]) != options["model"]:
        del options["without"]
    if settings.get("backbone", options["backbone"]) != options["backbone"]:
        del options["freeze"]
    return options
