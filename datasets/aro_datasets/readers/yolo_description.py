"""What names a YOLO dataset's classes and splits: a data.yaml, darknet's .data file, or only a names file."""

from pathlib import Path
from typing import Any

from aro_datasets.errors import AroError
from aro_datasets.readers.files import IMAGE_FOLDERS, as_path, child, files_in, split_named, subfolders, visible
from aro_datasets.text import read_lines, read_yaml

LABEL_FOLDERS = ("labels", "label", "annotations", "ann", "txt")

_YAML_SUFFIXES = (".yaml", ".yml")
_NAME_FILES = ("classes.txt", "obj.names", "_darknet.labels", "names.txt")
_YAML_NOTHING = ("", "null", "~", "None")
_TRAINING_KEYS = (
    *("lr", "lr0", "lrf", "momentum", "weight_decay", "warmup_epochs", "optimizer", "hsv_h", "hsv_s", "hsv_v"),
    *("degrees", "translate", "shear", "flipud", "fliplr", "mosaic", "mixup", "copy_paste", "close_mosaic"),
)


def is_names_file(path: Path) -> bool:
    return path.name.lower() in _NAME_FILES or path.suffix.lower() == ".names"


def description_file(source: Path) -> Path | None:
    if source.is_file():
        return source if source.suffix.lower() in (*_YAML_SUFFIXES, ".data") or is_names_file(source) else None
    if usual := child(source, "data.yaml", "data.yml", "dataset.yaml", "dataset.yml"):
        return usual
    others = [path for path in files_in(source, _YAML_SUFFIXES) if "names" in _read_yaml(path)]
    if len(others) > 1:
        raise AroError(
            f"{source} has several dataset files ({', '.join(path.name for path in others)}). Give one."
        )
    if others:
        return others[0]
    names = _names_file(source)
    darknet = files_in(source, {".data"})
    return darknet[0] if names and len(darknet) == 1 else names


def read_description(file: Path) -> dict[str, Any]:
    if file.suffix.lower() in _YAML_SUFFIXES:
        description = _read_yaml(file)
        if misplaced := [key for key in _TRAINING_KEYS if key in description]:
            raise AroError(
                f"{file}: `{misplaced[0]}` is a hyperparameter, and has no effect in a dataset's file. "
                "Move it under `space:` in a search's spec, or into the file for `aro train --hyp`."
            )
        return description
    if file.suffix.lower() != ".data":
        return {"names": [line for _, line in read_lines(file)]}
    pairs = (line.partition("=") for _, line in read_lines(file))
    stated = {key.strip().lower(): value.strip() for key, _, value in pairs}
    names = child(file.parent, as_path(stated.get("names", "")).name.lower()) or _names_file(file.parent)
    if not names:
        raise AroError(f"{file}: its names file was not found. Put it beside this one.")
    return {key: stated[key] for key in ("train", "valid") if key in stated} | read_description(names)


def class_names(description: dict[str, Any], file: Path) -> list[str]:
    names = description.get("names")
    if isinstance(names, dict):
        if set(names) != {str(index) for index in range(len(names))}:
            raise AroError(f"{file}: `names` must be numbered from 0 without gaps.")
        names = [names[str(index)] for index in range(len(names))]
    if not names or not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise AroError(f"{file}: `names` must list the classes, as in `names: [fish, crab]`.")
    if description.get("nc", str(len(names))) != str(len(names)):
        raise AroError(f"{file}: `nc` does not match the {len(names)} classes in `names`. Correct or remove it.")
    return names


def _read_yaml(file: Path) -> dict[str, Any]:
    document = read_yaml(file, as_strings=True)  # A class may be called `007` or `true`.
    return {str(key).lower(): value for key, value in document.items() if value not in _YAML_NOTHING}


def _names_file(source: Path) -> Path | None:
    """At the top, or else among the labels, where labelling tools leave a copy in each folder."""
    level = [source]
    for _ in range(3):
        files = [path for folder in level for path in visible(folder) if is_names_file(path)]
        if len({tuple(line for _, line in read_lines(file)) for file in files}) > 1:
            raise AroError(f"These list different classes: {', '.join(map(str, files))}. Keep the right one.")
        if files:
            return files[0]
        level = [folder for parent in level for folder in subfolders(parent) if _is_part_of_layout(folder.name)]
    return None


def _is_part_of_layout(name: str) -> bool:
    return bool(split_named(name)) or name.lower() in (*IMAGE_FOLDERS, *LABEL_FOLDERS)
