"""YOLO datasets in the Ultralytics and Roboflow layouts."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

from aro_datasets.checks import Findings
from aro_datasets.dataset import SPLIT_NAMES
from aro_datasets.errors import AroError
from aro_datasets.images import IMAGE_SUFFIXES
from aro_datasets.readers.listing import Entry, Listing, child, files_under, visible
from aro_datasets.readers.yolo_labels import read_labels
from aro_datasets.text import read_lines, read_yaml

_YAML_SUFFIXES = (".yaml", ".yml")
_NAME_FILES = ("classes.txt", "obj.names")
_YAML_NOTHING = ("", "null", "~", "None")


def recognises(source: Path) -> bool:
    return _description_file(source) is not None


def read(source: Path, findings: Findings) -> Listing:
    file = _description_file(source)
    assert file is not None
    description = _read_description(file)
    classes = _class_names(description, file)
    labels_in = cache(_label_files)
    used: set[Path | None] = set()
    splits: dict[str, list[Entry]] = {}
    for split, images in _images_by_split(description, file, findings).items():
        splits[split] = []
        for image in images:
            label = _label_for(image, labels_in)
            if label is None:
                findings.note("images without a label file, taken as backgrounds", image)
            used.add(label)
            read_boxes = partial(read_labels, label, len(classes), "kpt_shape" in description, findings)
            splits[split].append(Entry(image, read_boxes))
    for folder in sorted({label.parent for label in used if label}):
        for label in labels_in(folder).values():
            if label not in used and label.name.lower() not in _NAME_FILES:
                findings.note("label files without an image, left out", label)
    return Listing("yolo", classes, splits)


def _description_file(source: Path) -> Path | None:
    if source.is_file():
        return source if source.suffix.lower() in _YAML_SUFFIXES else None
    if usual := child(source, "data.yaml", "data.yml", "dataset.yaml", "dataset.yml"):
        return usual
    others = [path for path in visible(source) if path.suffix.lower() in _YAML_SUFFIXES]
    others = [path for path in others if "names" in _read_description(path)]
    if len(others) > 1:
        raise AroError(
            f"{source} has several dataset files ({', '.join(path.name for path in others)}). Give one."
        )
    return others[0] if others else child(source, *_NAME_FILES)


def _read_description(file: Path) -> dict[str, Any]:
    if file.suffix.lower() not in _YAML_SUFFIXES:
        return {"names": [line for _, line in read_lines(file)]}
    document = read_yaml(file, as_strings=True)  # A class may be called `007` or `true`.
    return {str(key).lower(): value for key, value in document.items() if value not in _YAML_NOTHING}


def _class_names(description: dict[str, Any], file: Path) -> list[str]:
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


def _images_by_split(description: dict[str, Any], file: Path, findings: Findings) -> dict[str, list[Path]]:
    root = file.parent
    splits: dict[str, list[Path]] = {}
    for split, aliases in SPLIT_NAMES.items():
        stated = next((description[alias] for alias in aliases if alias in description), None)
        if stated is None:
            folder = child(root, *aliases) or child(child(root, "images") or root, *aliases)
            places = [folder] if folder else []
        else:
            base = description.get("path", "")
            entries = stated if isinstance(stated, list) else [stated]
            if not all(isinstance(entry, str) for entry in [base, *entries]):
                raise AroError(f"{file}: `path` and `{split}` must be paths.")
            found = [_resolve(entry, root / _as_path(base), root, findings) for entry in entries]
            places = [place for place in found if place]
            if None in found and split == "test":  # Exports often name a test split that they lack.
                findings.note("test folders named but not found", f"{file}: {stated}")
            elif None in found:
                findings.errors.append(f"{file}: `{split}: {stated}` was not found. Correct the path.")
        if images := [image for place in places for image in _images_at(place, root, findings)]:
            splits[split] = list(dict.fromkeys(images))
        elif places and stated is not None and split != "test":
            findings.errors.append(f"{file}: `{split}: {stated}` holds no images.")
    if not splits and (flat := child(root, "images")):
        splits["train"] = files_under(flat, IMAGE_SUFFIXES)
    return splits


def _as_path(text: str) -> Path:
    return Path(text.replace("\\", "/"))


def _resolve(entry: str, base: Path, root: Path, findings: Findings) -> Path | None:
    """Where `entry` points, or, if it is stale, the longest tail of it that is inside the dataset."""
    stated = base / _as_path(entry)
    parts = [part for part in _as_path(entry).parts if part not in ("..", "/")]
    tails = [root.joinpath(*parts[start:]) for start in range(len(parts))]
    # A bare `images` would put every split's images into this one.
    tails = [tail for index, tail in enumerate(tails) if index == 0 or tail != root / "images"]
    if stated.exists():
        if entry.startswith("..") and tails and tails[0].exists() and not tails[0].samefile(stated):
            raise AroError(f"`{entry}` could mean {stated.resolve()} or {tails[0]}. Write the path in full.")
        return stated
    moved = next((tail for tail in tails if tail.exists()), None)
    if moved:
        findings.note("stale paths found inside the dataset instead", entry)
    return moved


def _images_at(place: Path, root: Path, findings: Findings) -> list[Path]:
    if place.is_dir():
        return files_under(child(place, "images") or place, IMAGE_SUFFIXES)
    images = []
    for number, line in read_lines(place):
        if image := _resolve(line, place.parent, root, findings):
            images.append(image)
        else:
            findings.errors.append(f"{place}:{number}: {line} was not found.")
    return images


def _label_files(folder: Path) -> dict[str, Path]:
    return {path.stem: path for path in visible(folder) if path.suffix.lower() == ".txt"}


def _label_for(image: Path, labels_in: Callable[[Path], dict[str, Path]]) -> Path | None:
    """In the `labels` twin of the nearest `images` folder, or beside the image."""
    images = next((folder for folder in image.parents if folder.name.lower() == "images"), None)
    folders = [image.parent]
    if images:
        below = image.parent.relative_to(images)
        folders[:0] = [images.with_name(name) / below for name in ("labels", "Labels", "LABELS")]
    return next((labels_in(folder)[image.stem] for folder in folders if image.stem in labels_in(folder)), None)
