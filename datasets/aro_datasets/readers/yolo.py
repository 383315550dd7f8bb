"""YOLO datasets in the Ultralytics, Roboflow and darknet layouts."""

from functools import cache, partial
from pathlib import Path
from typing import Any

from aro_datasets.checks import Findings
from aro_datasets.dataset import SPLIT_NAMES
from aro_datasets.errors import AroError
from aro_datasets.images import IMAGE_SUFFIXES
from aro_datasets.readers.files import (
    IMAGE_FOLDERS,
    ImageIndex,
    accept_outputs_at,
    as_path,
    child,
    existing,
    files_in,
    files_under,
    folded,
    split_folder,
)
from aro_datasets.readers.listing import Entry, Listing
from aro_datasets.readers.yolo_description import (
    LABEL_FOLDERS,
    class_names,
    description_file,
    is_names_file,
    read_description,
)
from aro_datasets.readers.yolo_labels import read_labels
from aro_datasets.text import MAX_LIST_BYTES, read_lines

_LIST_FILES = {f"{alias}.txt" for aliases in SPLIT_NAMES.values() for alias in aliases}


def recognises(source: Path) -> bool:
    return description_file(source) is not None


def has_labels(source: Path) -> bool:
    stems = {folded(image.stem) for image in files_under(source, IMAGE_SUFFIXES)}
    return source.is_file() or any(folded(file.stem) in stems for file in files_under(source, {".txt"}))


def read(source: Path, findings: Findings) -> Listing:
    file = description_file(source)
    assert file is not None
    description, root = read_description(file), source if source.is_dir() else source.parent
    classes, labels = class_names(description, file), _Labels(root)
    used: set[Path | None] = set()
    splits: dict[str, list[Entry]] = {}
    for split, images in _Images(root, file, findings).by_split(description).items():
        splits[split] = []
        for image in images:
            label = labels.of(image)
            if label is None:
                findings.note("images without a label file, taken as backgrounds", image)
            used.add(label)
            read_boxes = partial(read_labels, label, len(classes), "kpt_shape" in description, findings)
            splits[split].append(Entry(image, read_boxes))
    for folder in sorted({label.parent for label in used if label}):
        for label in files_in(folder, {".txt"}):
            if not (label in used or is_names_file(label) or label.name.lower() in _LIST_FILES):
                findings.note("label files without an image, left out", label)
    return Listing("yolo", classes, splits)


class _Images:
    def __init__(self, root: Path, file: Path, findings: Findings) -> None:
        self._root, self._file, self._findings, self._index = root, file, findings, ImageIndex(root)

    def by_split(self, description: dict[str, Any]) -> dict[str, list[Path]]:
        splits: dict[str, list[Path]] = {}
        for split, aliases in SPLIT_NAMES.items():
            stated = next((description[alias] for alias in aliases if alias in description), None)
            if stated is None:
                places = self._usual_places(split)
            else:
                places = self._stated_places(split, stated, description.get("path", ""))
            if images := [image for place in places for image in self._at(place, split)]:
                splits[split] = list(dict.fromkeys(images))
            elif places and stated is not None and split != "test":
                self._findings.errors.append(f"{self._file}: `{split}: {stated}` holds no images.")
        if self._file.suffix.lower() == ".data" and splits.get("test") == splits.get("val"):
            splits.pop("test", None)  # Darknet's guides call the validation list test.txt.
        if not (splits or "train" in description):
            splits["train"] = files_under(child(self._root, *IMAGE_FOLDERS) or self._root, IMAGE_SUFFIXES)
        return splits

    def _usual_places(self, split: str) -> list[Path]:
        root = self._root
        place = (
            child(root, *SPLIT_NAMES[split])
            or split_folder(child(root, *IMAGE_FOLDERS) or root, split)
            or child(root, *(f"{alias}.txt" for alias in SPLIT_NAMES[split]))
            or split_folder(root, split)
        )
        return [place] if place else []

    def _stated_places(self, split: str, stated: Any, base: Any) -> list[Path]:
        entries = stated if isinstance(stated, list) else [stated]
        if not all(isinstance(entry, str) for entry in [base, *entries]):
            raise AroError(f"{self._file}: `path` and `{split}` must be paths.")
        found = [self._resolve(entry, self._root / as_path(base)) for entry in entries]
        for place in filter(None, found):
            accept_outputs_at(place)
        if found == [None] and (usual := self._usual_places(split)):  # As with `val/images` for `valid/images`.
            self._findings.note("stale paths found inside the dataset instead", stated)
            return usual
        if None in found and split == "test":  # Exports often name a test split that they lack.
            self._findings.note("test folders named but not found", f"{self._file}: {stated}")
        elif None in found:
            self._findings.errors.append(f"{self._file}: `{split}: {stated}` was not found. Correct the path.")
        return [place for place in found if place]

    def _resolve(self, entry: str, base: Path) -> Path | None:
        """Where `entry` points, or, if it is stale, the longest tail of it that is inside the dataset."""
        stated, parts = base / as_path(entry), [part for part in as_path(entry).parts if part not in ("..", "/")]
        if stated.exists():
            inside = self._root.joinpath(*parts)
            if entry.startswith("..") and parts and inside.exists() and not inside.samefile(stated):
                raise AroError(f"`{entry}` could mean {stated.resolve()} or {inside}. Write the path in full.")
            return stated
        # A bare `images` would put every split's images into this one.
        tails = [
            parts[start:]
            for start in range(len(parts))
            if not start or parts[start].lower() != "images" or parts[start + 1 :]
        ]
        moved = next(filter(None, (existing(self._root, tail) for tail in tails)), None)
        if moved:
            self._findings.note("stale paths found inside the dataset instead", entry)
        return moved

    def _at(self, place: Path, split: str) -> list[Path]:
        if place.is_dir():
            return files_under(child(place, "images") or place, IMAGE_SUFFIXES)
        images = []
        for number, line in read_lines(place, MAX_LIST_BYTES):
            try:
                image = self._resolve(line.strip('"'), place.parent) or self._index.find(
                    as_path(line.strip('"')), split
                )
                if not image:
                    raise AroError(f"{line} was not found.")
                images.append(image)
            except (AroError, OSError) as error:
                self._findings.errors.append(f"{place}:{number}: {error}")
        return images


class _Labels:
    def __init__(self, root: Path) -> None:
        self._root, self._files_for = root, cache(self._look_up)

    def of(self, image: Path) -> Path | None:
        folders = self._files_for(image.parent)
        return next(
            (files[stem] for stem in (image.stem, folded(image.stem)) for files in folders if stem in files), None
        )

    def _look_up(self, folder: Path) -> list[dict[str, Path]]:
        """In the twin of the nearest images folder, beside the images, or in a labels folder near or above."""
        images = next((each for each in (folder, *folder.parents) if each.name.lower() in IMAGE_FOLDERS), None)
        places = [
            existing(images.parent, [name, *folder.relative_to(images).parts]) for name in LABEL_FOLDERS if images
        ]
        places += [folder, child(folder, *LABEL_FOLDERS)]
        if folder.is_relative_to(self._root) and not (images and images.is_relative_to(self._root)):
            places += [
                existing(self._root, [name, *folder.relative_to(self._root).parts]) for name in LABEL_FOLDERS
            ]
        return [_by_stem(place) for place in places if place]


def _by_stem(folder: Path) -> dict[str, Path]:
    files = [file for file in files_in(folder, {".txt"}) if not is_names_file(file)]
    return {folded(file.stem): file for file in files} | {file.stem: file for file in files}
