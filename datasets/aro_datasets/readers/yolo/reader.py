"""YOLO datasets in the Ultralytics, Roboflow and darknet layouts."""

from functools import cache, partial
from pathlib import Path

from aro_datasets.decoding.file_types import IMAGE_SUFFIXES
from aro_datasets.readers.checks import Findings
from aro_datasets.readers.files import child, existing, files_in, files_under
from aro_datasets.readers.foreign import label_format, refuse_other_labels
from aro_datasets.readers.listing import Entry, Listing, Reader
from aro_datasets.readers.pairing import (
    check_shared,
    companions,
    label_stems,
    note_backgrounds,
    note_unused,
    pair_by_name,
)
from aro_datasets.readers.split_names import IMAGE_FOLDERS
from aro_datasets.readers.yolo.classes import LABEL_FOLDERS, choose_classes, is_names_file
from aro_datasets.readers.yolo.description import darknet_file, description_file, read_description
from aro_datasets.readers.yolo.images import SplitImages
from aro_datasets.readers.yolo.labels import LabelFiles, count_classes, numeric_rows
from aro_datasets.schema import SPLIT_NAMES
from aro_datasets.text import folded

_LIST_FILES = {f"{alias}.txt" for aliases in SPLIT_NAMES.values() for alias in aliases}


class YoloReader(Reader):
    """Reads a folder, or the file that describes one."""

    suffixes = (".txt", ".data")
    recognises_class_lists = True

    def recognises(self, source: Path) -> bool:
        return description_file(source) is not None

    def is_label_file(self, path: Path) -> bool:
        return (
            path.suffix.lower() == ".txt"
            and any(len(row) >= 5 for row in numeric_rows(path))
            and not label_format(path)
        )

    def has_labels(self, source: Path) -> bool:
        stems = {folded(image.stem) for image in files_under(source, IMAGE_SUFFIXES)}
        return source.is_file() or any(folded(file.stem) in stems for file in files_under(source, {".txt"}))

    def read(self, source: Path, findings: Findings) -> Listing:
        file = description_file(source) or darknet_file(source)
        root = source if source.is_dir() else source.parent
        description = read_description(file, given=file == source) if file else {}
        finder = SplitImages(root, file, findings)
        splits = finder.by_split(description)
        labels = _label_files(splits, root, findings)
        found = (image for images in splits.values() for image in images if image not in finder.named)
        if left_out := companions(found, labels, findings):
            kept = {
                split: [image for image in images if image not in left_out] for split, images in splits.items()
            }
            splits = {split: images for split, images in kept.items() if images}
        files = list(labels.values())
        refuse_other_labels(files[:: len(files) // 20 + 1])
        check_shared(labels.items(), findings)
        note_backgrounds(
            (image for images in splits.values() for image in images if image not in labels), findings
        )
        folders = {label.parent for label in files}
        note_unused(_unused(set(files), folders, root), labels, "label files without an image, left out", findings)
        classes = choose_classes(description, file or root, root, folders, findings)
        if classes is None:
            classes = [str(label) for label in range(count_classes(files))]
            findings.note("classes called by their numbers, until a classes.txt or data.yaml names them", root)
        rows = LabelFiles(files, len(classes), "kpt_shape" in description, findings)
        entries = {
            split: [Entry(image, partial(rows.boxes, labels.get(image))) for image in images]
            for split, images in splits.items()
        }
        return Listing("yolo", classes, entries, labelled=bool(labels))


def _label_files(splits: dict[str, list[Path]], root: Path, findings: Findings) -> dict[Path, Path]:
    """Finds each image's labels in the usual places, or for a split that has none there, in any folder."""
    usual = _Labels(root)
    labels = {image: label for images in splits.values() for image in images if (label := usual.of(image))}
    # A test split may well have no labels, and someone's predictions must not pass for them.
    bare = [split for split, images in splits.items() if not any(image in labels for image in images)]
    if images := [image for split in bare if split != "test" or not labels for image in splits[split]]:
        used = set(labels.values())
        spare = [file for file in files_under(root, {".txt"}) if file not in used and not is_names_file(file)]
        labels |= pair_by_name(images, spare, root, findings)
    return labels


def _unused(used: set[Path], folders: set[Path], root: Path) -> list[Path]:
    """Lists the other label files in the folders of the used ones, and in any `labels` folder above those."""
    tops = {
        above
        for folder in folders
        for above in (folder, *folder.parents)
        if above.name.lower() in LABEL_FOLDERS and above.parent.is_relative_to(root)
    }
    files = {file for top in tops for file in files_under(top, {".txt"}, ordered=False)}
    unused = sorted(files.union(*(files_in(folder, {".txt"}) for folder in folders)) - used)
    return [file for file in unused if not (is_names_file(file) or file.name.lower() in _LIST_FILES)]


class _Labels:
    """Finds label files in the usual places."""

    def __init__(self, root: Path) -> None:
        self._root, self._files_for = root, cache(self._look_up)

    def of(self, image: Path) -> Path | None:
        folders = self._files_for(image.parent)
        for name in label_stems(image):
            for stem in (name, folded(name)):
                for files in folders:
                    if stem in files:
                        return files[stem]
        return None

    def _look_up(self, folder: Path) -> list[dict[str, Path]]:
        """Indexes the `labels` beside the nearest `images`, the folder itself, and `labels` in or above it."""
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
