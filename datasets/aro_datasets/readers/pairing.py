"""Which label file is which image's, where the folders' names do not tell."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import cv2

from aro_datasets.decoding.decoders import read_image_file
from aro_datasets.decoding.file_types import COMMON_IMAGE_SUFFIXES, MEDIA_SUFFIXES
from aro_datasets.errors import AroError
from aro_datasets.images import decode
from aro_datasets.readers.checks import Findings
from aro_datasets.readers.files import files_except
from aro_datasets.readers.foreign import label_format
from aro_datasets.readers.split_names import split_of_path
from aro_datasets.text import folded

_RECOMPRESSED = 4
"""The mean difference in grey levels up to which two files hold one picture."""
_Place = tuple[str, ...]


def pair_by_name(images: list[Path], labels: Iterable[Path], root: Path, findings: Findings) -> dict[Path, Path]:
    """Pairs images with label files of the same name, never across splits.

    It looks first in folders whose paths differ in one name, and then anywhere.
    """

    @cache
    def describe(folder: Path) -> tuple[set[_Place], str | None]:
        parts = tuple(map(folded, folder.parts[len(root.parts) if folder.is_relative_to(root) else 0 :]))
        shortened = {parts[:index] + parts[index + 1 :] for index in range(len(parts))}
        return {parts, *shortened}, split_of_path(Path(*parts, "file"))

    pairs: dict[Path, Path] = {}
    for nearby in (True, False):
        index: dict[tuple[_Place, str], list[Path]] = defaultdict(list)
        used = set(pairs.values())
        for label in (labels := [label for label in labels if label not in used]):
            for place in describe(label.parent)[0] if nearby else [()]:
                index[place, folded(label.stem)].append(label)
        for image in (image for image in images if image not in pairs):
            places, split = describe(image.parent)
            keys = [(place, folded(name)) for place in (places if nearby else [()]) for name in label_stems(image)]
            found = {label for key in keys for label in index.get(key, [])}
            fitting = sorted(each for each in found if not split or describe(each.parent)[1] in (None, split))
            if len(fitting) > 1:
                raise AroError(
                    f"{fitting[0]} and {fitting[1]} could both be the labels of {image}. "
                    "Call the right folder `labels`, and put it beside the images' folder."
                )
            if fitting:
                pairs[image] = fitting[0]
    for folder in sorted({label.parent for label in pairs.values()}):
        findings.note("label folders found by the names of their files", folder)
    return pairs


def label_stems(image: Path) -> tuple[str, str]:
    """Returns the stems that the image's label file may have: `a.txt`, or by some tools `a.jpg.txt`."""
    return image.stem, image.name


def check_shared(pairs: Iterable[tuple[Path, Path]], findings: Findings) -> None:
    """Reports images that share a label file. It is an error unless they are the same picture."""
    owners: dict[Path, Path] = {}
    for image, label in pairs:
        if (owner := owners.setdefault(label, image)) == image:
            continue
        if _same_picture(owner, image):
            findings.note("pictures that are there twice, with one label file", f"{owner} = {image}")
        else:
            findings.errors.append(
                f"{owner} and {image} are different pictures with one label file, {label}. Remove or rename one."
            )


def _same_picture(*files: Path) -> bool:
    try:
        one, other = (decode(read_image_file(file), str(file)) for file in files)
    except (AroError, OSError):
        return False
    if one.shape != other.shape:
        return False
    # JPEG drops fine detail, so that does not count.
    return bool(cv2.absdiff(cv2.blur(one, (5, 5)), cv2.blur(other, (5, 5))).mean() <= _RECOMPRESSED)


def note_unused(labels: list[Path], images: Iterable[Path], what: str, findings: Findings) -> None:
    """Notes label files without an image, and any file of an unknown type that may be that image."""
    for label in labels:
        findings.note(what, label)
    stems = {folded(label.stem) for label in labels}
    for folder in sorted({image.parent for image in images}) if labels else []:
        for file in files_except(folder, {*MEDIA_SUFFIXES, ".txt", ".xml", ".json"}):
            if folded(file.stem) in stems:
                findings.note("labelled files of a type that is not read; convert them to PNG or JPEG", file)


def companions(images: Iterable[Path], labelled: Iterable[Path], findings: Findings) -> set[Path]:
    """Finds and notes icons, previews and depth maps: files of an uncommon type that no labelled image has."""
    types = {image.suffix.lower() for image in labelled}
    if not types:
        return set()
    types |= COMMON_IMAGE_SUFFIXES
    found = {image for image in images if image.suffix.lower() not in types}
    for image in sorted(found):
        findings.note("files of a type that no labelled image has, left out", image)
    return found


def note_backgrounds(images: Iterable[Path], findings: Findings) -> None:
    """Notes images without a label file, and those of them that have one in another format."""
    for image in images:
        findings.note("images without a label file, taken as backgrounds", image)
        if (other := image.with_suffix(".json")).exists() and (name := label_format(other)):
            findings.note(f"labels in {name}, which is not read, so that their images are backgrounds", other)
