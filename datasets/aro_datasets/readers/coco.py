"""COCO JSON: one file, or one for each split. Ids mean something only within a file; names join the files."""

import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from aro_datasets.errors import AroError
from aro_datasets.readers.checks import Findings, RawBox
from aro_datasets.readers.coco_boxes import box_corners, five_number_form, without_outline
from aro_datasets.readers.files import ANY_IMAGE, ImageIndex, as_path, child, files_in, subfolders, survey
from aro_datasets.readers.foreign import label_format, refuse_other_labels
from aro_datasets.readers.geometry import ROTATED
from aro_datasets.readers.listing import Entry, Listing, Reader, check_size
from aro_datasets.readers.split_names import IMAGE_FOLDERS, split_in, split_named, split_of_path
from aro_datasets.text import read_within

MAX_BYTES = 4 << 30

_ANNOTATION_FOLDERS = ("annotations", "annotation", "labels")
_DETECTRON2_ROTATED = 4
_Id = int | float | str


class _Image(msgspec.Struct):
    id: _Id
    file_name: str
    width: float | None = None
    height: float | None = None


class _Category(msgspec.Struct):
    id: _Id
    name: str | int


class _Annotation(msgspec.Struct):
    image_id: _Id
    category_id: _Id
    bbox: tuple[float, ...]
    rotation: float = 0
    bbox_mode: Any = None
    id: _Id | None = None
    iscrowd: bool | int | None = False


class _Document(msgspec.Struct):
    images: list[Any]
    categories: list[_Category]
    annotations: list[Any] = []


class CocoReader(Reader):
    """Reads a JSON file, or those in a folder and its splits' folders."""

    def recognises(self, source: Path) -> bool:
        return source.suffix.lower() == ".json" if source.is_file() else any(_annotation_files(source))

    def read(self, source: Path, findings: Findings) -> Listing:
        root = source
        if source.is_file():
            root = source.parents[source.parent.name.lower() in _ANNOTATION_FOLDERS]
        files = {source: None} if source.is_file() else _splits_of_files(source, findings)
        read_files = [_File(path, findings) for path in files]
        ids: dict[str, str] = {}
        for file in read_files:
            ids = {**{name: id_ for id_, name in reversed(file.used_categories().items())}, **ids}
        classes = list(dict.fromkeys(name for file in read_files for name in file.used_categories().values()))
        # Files with the same categories keep their order, though the first file may lack the first classes.
        if len({tuple(file.categories.items()) for file in read_files}) == 1:
            classes.sort(key=lambda name: list(read_files[0].categories).index(ids[name]))
        for name in dict.fromkeys(name for file in read_files for name in file.categories.values()):
            if name not in classes:
                findings.note("categories without boxes, left out", name)
        labels, index = {name: label for label, name in enumerate(classes)}, _image_index(root, read_files)
        splits: dict[str, list[Entry]] = defaultdict(list)
        for file in read_files:
            for split, entry in file.entries(files[file.path], source.is_file(), labels, index):
                splits[split].append(entry)
        numbered = all(re.fullmatch(r"-?\d{1,18}", id_) for id_ in ids.values())
        return Listing("coco", classes, dict(splits), [int(ids[name]) for name in classes] if numbered else [])


def _image_index(root: Path, files: list["_File"]) -> ImageIndex:
    """Indexes the images under `root`, or if it has none, those in the folders beside it."""
    if any(file.suffix.lower() in ANY_IMAGE for file in survey(root)):
        return ImageIndex(root)
    stated = [as_path(image.file_name) for file in files for _, image in file.images[:5]]
    siblings = [
        folder
        for folder in subfolders(root.parent)
        if folder.name.lower() in IMAGE_FOLDERS
        or split_named(folder.name)
        or any(folder.name in path.parts or os.path.isfile(folder / path) for path in stated)  # noqa: PTH113
    ]
    return ImageIndex(root.parent, root, *(folder for folder in siblings if folder != root))


def _annotation_files(source: Path) -> Iterator[Path]:
    for place in (source, *(folder for folder in subfolders(source) if split_named(folder.name))):
        for folder in filter(None, [place, child(place, *_ANNOTATION_FOLDERS)]):
            yield from filter(_mentions_categories, files_in(folder, {".json"}))


def _mentions_categories(path: Path) -> bool:
    """Whether a file looks like COCO. It is not parsed, so that a broken COCO file is still reported."""
    if path.stat().st_size > MAX_BYTES:
        return True
    text = path.read_bytes().replace(b"\0", b"").lower()
    keys = sum(key in text for key in (b'"images"', b'"categories"', b'"category_id"', b'"file_name"'))
    return keys > 2 or (keys == 2 and not label_format(path))


def _splits_of_files(source: Path, findings: Findings) -> dict[Path, str | None]:
    """Chooses the files to read, each with its split, or None if its images' paths must tell."""
    files = list(_annotation_files(source))
    # COCO's own download also has captions and keypoints.
    files = [file for file in files if file.name.lower().startswith("instances")] or files
    by_split = defaultdict(list)
    for file in files:
        names = reversed(file.relative_to(source).with_suffix("").parts)
        by_split[next(filter(None, map(split_in, names)), None)].append(file)
    if "train" in by_split:
        for file in by_split.pop(None, []):
            findings.note("COCO files of no split, left out", file)
    for split, (first, *others) in by_split.items():
        if others:
            raise AroError(
                f"{first} and {others[0]} could both be the {split or 'whole'} set. Give one, or move one."
            )
    order = ["train", None, "val", "test"]
    return {
        by_split[split][0]: split or ("train" if len(by_split) > 1 else None)
        for split in order
        if split in by_split
    }


def _key(id_: _Id) -> str:
    return str(int(id_) if isinstance(id_, float) and id_.is_integer() else id_)


class _File:
    def __init__(self, path: Path, findings: Findings) -> None:
        self.path, self._findings = path, findings
        try:
            parsed = json.loads(read_within(path, MAX_BYTES, "a COCO file"), object_pairs_hook=without_outline)
            document = msgspec.convert(parsed, _Document)
        except json.JSONDecodeError as error:
            if error.msg == "Extra data":  # A document on each line.
                refuse_other_labels([path])
            raise AroError(
                f"{path}:{error.lineno}: not valid JSON: {error.msg}, at column {error.colno}."
            ) from error
        except UnicodeDecodeError as error:
            raise AroError(f"{path}: not UTF-8 text. Save it as UTF-8.") from error
        except RecursionError as error:
            raise AroError(f"{path}: nested too deeply to be a COCO file.") from error
        except ValueError as error:
            refuse_other_labels([path])
            raise AroError(f"{path}: not a COCO file: {error}.") from error
        by_id = sorted(document.categories, key=lambda each: (len(_key(each.id)), _key(each.id)))
        self.categories = {_key(each.id): str(each.name).strip() for each in by_id}
        self.images: list[tuple[str, _Image]] = list(self._converted(document.images, _Image, "images"))
        self._refuse_repeats("category", [id_ for id_, _ in {(_key(each.id), each.name) for each in by_id}])
        self._refuse_repeats("image", [_key(image.id) for _, image in self.images])
        self._boxes: dict[str, list[tuple[str, RawBox]]] = {_key(image.id): [] for _, image in self.images}
        annotations = list(self._converted(document.annotations, _Annotation, "annotations"))
        sizes = {_key(image.id): (image.width, image.height) for _, image in self.images}
        turned = [each for _, each in annotations if len(each.bbox) == 5]
        self._form = five_number_form(
            [(each.bbox, sizes.get(_key(each.image_id), (None, None))) for each in turned],
            any(each.bbox_mode == _DETECTRON2_ROTATED for each in turned),
        )
        for where, annotation in annotations:
            self._add(where, annotation)
        corners = [box.corners for boxes in self._boxes.values() for _, box in boxes]
        if corners and all(max(each) <= 1.5 for each in corners):
            findings.errors.append(f"{path}: the boxes are fractions of the image. COCO's are in pixels.")

    def used_categories(self) -> dict[str, str]:
        used = {category for boxes in self._boxes.values() for category, _ in boxes}
        return {id_: name for id_, name in self.categories.items() if id_ in used}

    def entries(
        self, split: str | None, given: bool, labels: dict[str, int], index: ImageIndex
    ) -> Iterator[tuple[str, Entry]]:
        """Yields each image with its split, which without `split` comes from the image's path.

        A `given` file of one split is a whole dataset.
        """
        named_splits = set() if split else {split_of_path(as_path(image.file_name)) for _, image in self.images}
        by_path = "train" in named_splits or (None not in named_splits and len(named_splits) > given)
        near = split or split_in(self.path.stem) or split_named(self.path.parent.name)
        for where, image in self.images:
            stated = as_path(image.file_name)
            try:
                beside = self.path.parent / stated
                found = beside if beside.is_file() else index.find(stated, near)
                if not found:
                    raise AroError(f"{image.file_name} was not found.")
            except (AroError, OSError) as error:
                self._findings.errors.append(f"{where}: {error}")
                continue
            named = self._boxes[_key(image.id)]
            boxes = [box._replace(label=labels[self.categories[category]]) for category, box in named]
            own = split or (by_path and split_of_path(stated)) or "train"
            yield own, Entry(found, partial(_boxes, f"{where} ({image.file_name})", image, boxes, self._findings))

    def _converted(self, items: list[Any], kind: type, key: str) -> Iterator[tuple[str, Any]]:
        for number, item in enumerate(items):
            where = f"{self.path}: {key}[{number}]"
            try:
                yield where, msgspec.convert(item, kind, strict=False)
            except msgspec.ValidationError as error:
                self._findings.errors.append(f"{where}: {error}.")

    def _add(self, where: str, annotation: _Annotation) -> None:
        category, count = _key(annotation.category_id), len(annotation.bbox)
        if count not in (4, 5, 8):
            self._findings.errors.append(f"{where}: `bbox` has {count} numbers. Expected x, y, width, height.")
        elif category not in self.categories:
            self._findings.errors.append(f"{where}: category {category} is not among the file's categories.")
        elif (boxes := self._boxes.get(_key(annotation.image_id))) is None:
            self._findings.note("annotations of no listed image, left out", where)
        else:
            crowd = annotation.iscrowd not in (None, 0)
            if crowd:
                self._findings.note("crowd boxes, neither trained on nor scored", where)
            if count == 5:
                self._findings.note(f"boxes of five numbers, read as {self._form}", where)
            elif count == 8 or annotation.rotation % 180:
                self._findings.note(ROTATED, where)
            corners = box_corners(annotation.bbox, annotation.rotation, self._form)
            boxes.append((category, RawBox(where, -1, corners, crowd)))

    def _refuse_repeats(self, kind: str, ids: list[str]) -> None:
        for id_, count in Counter(ids).items():
            if count > 1:
                self._findings.errors.append(f"{self.path}: the {kind} id {id_} is used {count} times.")


def _boxes(
    where: str, image: _Image, boxes: list[RawBox], findings: Findings, width: int, height: int
) -> list[RawBox]:
    if boxes:
        check_size(where, (image.width, image.height), width, height, findings)
    return boxes
