"""Settings from YAML files and flags, and the differences between two sets of them."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from aro_datasets.errors import AroError, refuse_unknown
from aro_datasets.storage.store import is_remote
from aro_datasets.text import read_yaml
from aro_detector.config.hyperparameters import HYPERPARAMETERS
from aro_detector.config.settings import Fitness, TrainOptions


def read_settings_file(file: Path | None, verbatim: str | None = None) -> dict[str, Any]:
    """Read a YAML file, with its keys in lower case except for the names in the section `verbatim`."""
    if file is None:
        return {}
    written = _lower_keys(read_yaml(file), file, 1)
    document: dict[str, Any] = _lower_keys(written, file)
    if isinstance(section := written.get(verbatim), dict):
        document[str(verbatim)] = {str(name): _lower_keys(value, file, 1) for name, value in section.items()}
    for name in ("weights", "from", "latency_file"):
        if isinstance(place := document.get(name), str) and not is_remote(place):
            document[name] = str(file.parent / Path(place).expanduser())
    # A null is a key left out, except that a null backbone has always meant training from scratch.
    return {key: value for key, value in document.items() if value is not None or key == "backbone"}


def predates_recipes(document: Mapping[str, Any]) -> bool:
    """Whether settings were written by or for a release that had no recipes and trained from scratch."""
    return "recipe" not in document and ("source" in document or document.get("backbone", "") is None)


def source_of(document: Mapping[str, Any]) -> dict[str, Any]:
    """The section in which an export, or a training's folder, says where its settings came from."""
    return source if isinstance(source := document.get("source"), dict) else {}


def convert[Options: TrainOptions](kind: type[Options], given: Mapping[str, Any], section: str) -> Options:
    """Check settings and make a `kind` of them. Hyperparameters other than `batch` must be in `section`."""
    document = dict(given)
    for name in ("fitness", section):
        if not isinstance(document.get(name, {}), dict):
            raise AroError(f"`{name}` must hold indented lines of the form `key: value`.")
    if "batch" in document:
        document[section] = document.get(section, {}) | {"batch": document.pop("batch")}
    for hyperparameter in HYPERPARAMETERS:
        if hyperparameter.name in document:
            raise AroError(f"`{hyperparameter.name}` is a hyperparameter. Put it under `{section}:`.")
    refuse_unknown(document, (*kind.__struct_encode_fields__, "batch"), "setting")
    refuse_unknown(document.get("fitness", {}), Fitness.__struct_fields__, "fitness weight")
    for name in ("recipe", "precision", "strategy"):
        if isinstance(document.get(name), str):
            document[name] = document[name].lower()
    if isinstance(document.get("without"), str):
        document["without"] = document["without"].replace(",", " ").split()
    try:
        return msgspec.convert(document, kind, strict=False)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$.")
        raise AroError(f"{place.rstrip('`') or 'Settings'}: {problem}.") from error


def differences(before: Any, now: Any, name: str = "") -> Iterator[str]:
    """A line for each value in which two nested mappings differ."""
    if isinstance(before, dict) and isinstance(now, dict):
        for key in before | now:
            yield from differences(before.get(key), now.get(key), f"{name}.{key}".lstrip("."))
    elif before != now:
        yield f"{name}: was {'not set' if before is None else before}, is now {'not set' if now is None else now}"


def _lower_keys(value: Any, file: Path, depth: int = 3) -> Any:
    if not (depth and isinstance(value, dict)):
        return value
    lowered = {str(key).lower(): _lower_keys(item, file, depth - 1) for key, item in value.items()}
    if len(lowered) < len(value):
        raise AroError(f"{file}: two of these keys differ only in letter case: {', '.join(map(str, value))}.")
    return lowered
