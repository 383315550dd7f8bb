"""What names a YOLO dataset's classes and splits: a data.yaml, darknet's .data file, or only a names file."""

import re
from pathlib import Path
from typing import Any

from aro_datasets.errors import AroError
from aro_datasets.readers.files import as_path, child, files_in
from aro_datasets.readers.yolo.classes import YAML_SUFFIXES, is_names_file, names_files, read_keys, read_names
from aro_datasets.text import read_lines, read_start

_TRAINING_KEYS = (
    *("lr", "lr0", "lrf", "momentum", "weight_decay", "warmup_epochs", "optimizer", "hsv_h", "hsv_s", "hsv_v"),
    *("degrees", "translate", "shear", "flipud", "fliplr", "mosaic", "mixup", "copy_paste", "close_mosaic"),
)


def description_file(source: Path) -> Path | None:
    """Finds the file that describes a dataset.

    A .data file without a names file beside it may describe a subfolder, and is left to `darknet_file`.
    """
    if source.is_file():
        return source if source.suffix.lower() in (*YAML_SUFFIXES, ".data") or is_names_file(source) else None
    if usual := child(source, "data.yaml", "data.yml", "dataset.yaml", "dataset.yml"):
        return usual
    keys = {path: read_keys(path).keys() for path in files_in(source, YAML_SUFFIXES)}
    others = [path for path in keys if "names" in keys[path]]
    others = others or [path for path in keys if "nc" in keys[path] and keys[path] & {"train", "val", "test"}]
    if len(others) > 1:
        raise AroError(
            f"{source} has several dataset files ({', '.join(path.name for path in others)}). Give one."
        )
    if others:
        return others[0]
    names = next(names_files(source), [None])[0]
    return names and (darknet_file(source) or names)


def darknet_file(source: Path) -> Path | None:
    files = files_in(source, {".data"})
    return files[0] if len(files) == 1 and "=" in read_start(files[0]) else None


def read_description(file: Path, given: bool) -> dict[str, Any]:
    """Reads any description into the keys of a data.yaml.

    A names file settles the classes only if it is `given`, by the user or by a description.
    """
    if file.suffix.lower() == ".data":
        return _read_darknet(file)
    if file.suffix.lower() not in YAML_SUFFIXES:
        return {"names": read_names(file)} if given else {}
    description = read_keys(file)
    if misplaced := [key for key in _TRAINING_KEYS if key in description]:
        raise AroError(
            f"{file}: `{misplaced[0]}` is a hyperparameter, and has no effect in a dataset's file. "
            "Move it under `space:` in a search's spec, or into the file for `aro train --hyp`."
        )
    if isinstance(stated := description.get("names"), str) and (names := _named_file(file, stated)):
        description["names"] = read_names(names)
    return description


def _read_darknet(file: Path) -> dict[str, Any]:
    pairs = (re.split(r"\s#\s", line)[0].partition("=") for _, line in read_lines(file))
    stated = {key.strip().lower(): value.strip() for key, _, value in pairs}
    description: dict[str, Any] = {key: stated[key] for key in ("train", "valid") if stated.get(key)}
    if names := _named_file(file, stated.get("names", "")):
        description["names"] = read_names(names)
    elif "classes" in stated and not any(names_files(file.parent)):
        description["nc"] = stated["classes"]
    return description


def _named_file(description: Path, stated: str) -> Path | None:
    found = child(description.parent, as_path(stated).name.lower()) or description.parent / as_path(stated)
    return found if found.is_file() else None
