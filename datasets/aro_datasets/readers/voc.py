"""Pascal VOC: Annotations/*.xml, JPEGImages and ImageSets/Main, or XML files beside the images."""

import codecs
import math
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import filterfalse
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException, ElementTree

from aro_datasets.decoding.file_types import IMAGE_SUFFIXES
from aro_datasets.errors import AroError
from aro_datasets.readers.checks import Findings, RawBox
from aro_datasets.readers.files import as_path, child, files_in, files_under
from aro_datasets.readers.foreign import images_under, other_labels
from aro_datasets.readers.geometry import ROTATED, Corners, around_points, around_rotated, from_centre
from aro_datasets.readers.listing import Entry, Listing, Reader, check_size
from aro_datasets.readers.pairing import check_shared, companions, note_backgrounds, note_unused, pair_by_name
from aro_datasets.readers.split_names import IMAGE_FOLDERS, split_of_path
from aro_datasets.schema import SPLIT_NAMES
from aro_datasets.text import MAX_LABEL_BYTES, MAX_LIST_BYTES, folded, read_lines, read_start, read_within

_XML_FOLDERS = ("annotations", "annotation", "xml", "xmls", "labels")
_CORNER_TAGS = [
    (parent, *(f"{axis}{corner}" for corner in corners for axis in "xy"))
    for parent in ("robndbox", "rotated_bndbox", "bndbox")
    for corners in ("0123", "1234", ("_left_top", "_right_top", "_right_bottom", "_left_bottom"))
]


@dataclass(frozen=True)
class _Document:
    path: Path
    size: tuple[float, float] | None
    objects: list[tuple[str, RawBox]]
    """Each box with its class name: labels are numbered once every file is read."""
    image_name: str = ""


class VocReader(Reader):
    """Reads a folder with an XML file for each labelled image."""

    suffixes = (".xml",)

    def recognises(self, source: Path) -> bool:
        return _folders(source) is not None

    def is_label_file(self, path: Path) -> bool:
        return path.suffix.lower() == ".xml" and bool(
            re.search(r"<(\w+:)?annotation[\s>/]", read_start(path), re.I)
        )

    def read(self, source: Path, findings: Findings) -> Listing:
        folder, xml_folder = _folders(source) or (_image_folder(source), source)
        files = {_stem(path, xml_folder): path for path in files_under(xml_folder, {".xml"})}
        images = _by_stem(folder, files, findings)
        own = _label_files(images, files, source, findings)
        splits = _stems_by_split(source, images, own, findings) or {"train": list(images)}
        if list(splits) == ["train"]:
            splits = _by_folder(splits["train"], folder.relative_to(source))
        listed = {stem for stems in splits.values() for stem in stems}
        own = {stem: path for stem, path in own.items() if stem in listed}
        unused = list(filterfalse(set(own.values()).__contains__, files.values()))
        note_unused(unused, images.values(), "annotations of no listed image, left out", findings)
        note_backgrounds((images[stem] for stem in sorted(listed - set(own))), findings)
        check_shared(((images[stem], path) for stem, path in own.items()), findings)
        documents = {stem: _parse(path, findings) for stem, path in own.items()}
        classes = sorted({name for document in documents.values() for name, _ in document.objects})
        labels = {name: label for label, name in enumerate(classes)}
        entries = {
            split: [Entry(images[stem], partial(_boxes, documents.get(stem), labels, findings)) for stem in stems]
            for split, stems in splits.items()
        }
        return Listing("voc", classes, entries, labelled=bool(classes), numbers_classes=False)


def _folders(source: Path) -> tuple[Path, Path] | None:
    """Returns the folder of the images and that of the XML files, if the layout is a usual one."""
    images, annotations = child(source, "jpegimages", *IMAGE_FOLDERS), child(source, *_XML_FOLDERS)
    if images and annotations and files_under(annotations, {".xml"}):
        return images, annotations
    stems = {path.stem for path in files_in(source, {".xml"})}
    return (
        (source, source)
        if stems and any(path.stem in stems for path in files_in(source, IMAGE_SUFFIXES))
        else None
    )


def _image_folder(source: Path) -> Path:
    named = child(source, "jpegimages", *IMAGE_FOLDERS)
    return named or Path(
        os.path.commonpath({image.parent for image in files_under(source, IMAGE_SUFFIXES)} or [source])
    )


def _stem(path: Path, folder: Path) -> str:
    return "/".join([*path.parts[len(folder.parts) : -1], path.stem])


def _by_stem(folder: Path, files: dict[str, Path], findings: Findings) -> dict[str, Path]:
    """Lists images by their path without the suffix. Of several with one, it takes that which the XML names."""
    namesakes: dict[str, list[Path]] = {}
    for image in images_under(folder, findings):
        namesakes.setdefault(_stem(image, folder), []).append(image)
    images = {}
    for stem, (first, *others) in namesakes.items():
        images[stem] = first
        if others:
            name = _parse(files[stem], Findings()).image_name if stem in files else ""
            named = [image for image in namesakes[stem] if folded(image.name) == folded(name)]
            if len(named) != 1:
                raise AroError(f"{first} and {others[0]} differ only in their ending. Remove or rename one.")
            images[stem] = named[0]
            for image in filterfalse(named.__contains__, namesakes[stem]):
                findings.note("images whose label file names another image, left out", image)
    return images


def _label_files(
    images: dict[str, Path], files: dict[str, Path], source: Path, findings: Findings
) -> dict[str, Path]:
    """Finds each image's XML file, at the same place within its folder, or else by name."""
    spelled = {folded(stem): path for stem, path in files.items() if stem not in images}
    found = (
        (stem, files.get(stem) or spelled.get(folded(stem)) or spelled.get(folded(stem + image.suffix)))
        for stem, image in images.items()
    )
    if own := {stem: path for stem, path in found if path}:
        return own
    pairs = pair_by_name(list(images.values()), files.values(), source, findings)
    return {stem: pairs[image] for stem, image in images.items() if image in pairs}


def _by_folder(stems: list[str], folder: Path) -> dict[str, list[str]]:
    """Divides images by folders such as images/train and images/val."""
    splits: dict[str, list[str]] = {}
    for stem in stems:
        splits.setdefault(split_of_path(folder / stem) or "train", []).append(stem)
    return splits


def _stems_by_split(
    source: Path, images: dict[str, Path], labelled: Iterable[str], findings: Findings
) -> dict[str, list[str]]:
    """Divides images by the lists in ImageSets. Those in no list train, if there is no list for training."""
    sets = child(source, "imagesets")
    folder = sets and (child(sets, "main") or sets)

    spelled = {folded(stem): stem for stem in images}

    def find(line: str) -> str | None:
        bare = line.rpartition(".")[0]
        exact = next((each for each in (line, bare) if each in images), None)
        return exact or spelled.get(folded(line)) or spelled.get(folded(bare))

    def listed(*names: str) -> list[str]:
        file = folder and child(folder, *(f"{name}.txt" for name in names))
        stems = []
        for number, line in read_lines(file, MAX_LIST_BYTES) if file else []:
            entry = re.split(r"(?:^|\s+)#", line)[0].strip('"')
            if stem := find(line) or find(entry):  # A name may hold a `#`.
                stems.append(stem)
            elif entry:
                findings.errors.append(f"{file}:{number}: there is no image called {entry!r}.")
        return list(dict.fromkeys(stems))

    splits = {split: listed(*aliases) for split, aliases in SPLIT_NAMES.items()}
    if not splits["train"]:
        held_out = {*splits["val"], *splits["test"]}
        if not (stems := listed("trainval")):
            rest = {stem: image for stem, image in images.items() if stem not in held_out}
            left_out = companions(rest.values(), map(images.__getitem__, labelled), findings)
            stems = [stem for stem, image in rest.items() if image not in left_out]
        splits["train"] = [stem for stem in stems if stem not in held_out]
    return {split: stems for split, stems in splits.items() if stems}


def _parse(path: Path, findings: Findings) -> _Document:
    try:
        root = ElementTree.fromstring(_without_blank_start(read_within(path, MAX_LABEL_BYTES, "an XML file")))
    except (AroError, OSError) as error:
        findings.errors.append(str(error))
        return _Document(path, None, [])
    except (ParseError, DefusedXmlException, ValueError, LookupError) as error:
        findings.errors.append(f"{path}: not readable as XML ({error}).")
        return _Document(path, None, [])
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    objects = []
    for number, element in enumerate(root.findall("object"), 1):
        where = f"{path}: object {number}"
        name = element.findtext("name", "").strip()
        corners = _corners(element, where, findings)
        if not (name and corners):
            needs = f"{where}: needs a name, and a bndbox with numbers for xmin, ymin, xmax, ymax."
            findings.errors.append(other_labels([path]) or needs)
            continue
        difficult = element.findtext("difficult", "").strip().lower() in ("1", "true")
        if difficult:
            findings.note("difficult objects, neither trained on nor scored", where)
        objects.append((name, RawBox(where, -1, corners, difficult)))
    if root.tag != "annotation" and not objects and (other := other_labels([path])):
        findings.errors.append(other)
    width, height = _number(root, "size/width"), _number(root, "size/height")
    image_name = as_path(root.findtext("filename", "").strip()).name
    return _Document(path, (width, height) if width and height else None, objects, image_name)


def _corners(element: Element, where: str, findings: Findings) -> Corners | None:
    """Returns the object's box, or the upright box around it if it is rotated."""
    upright = _numbers(element, "bndbox", "xmin", "ymin", "xmax", "ymax")
    degrees = _rotation(element)
    if upright and element.findtext("type", "").strip() != "robndbox":
        corners = upright[0], upright[1], upright[2], upright[3]
        if not degrees % 180:
            return corners
        corners = around_rotated(corners, degrees)
    elif turned := _numbers(element, "robndbox", "cx", "cy", "w", "h", "angle"):
        corners = around_rotated(from_centre(*turned[:4]), math.degrees(turned[4]))
    elif points := next(filter(None, (_numbers(element, *tags) for tags in _CORNER_TAGS)), None):
        corners = around_points(points)
    else:
        return None
    findings.note(ROTATED, where)
    return corners


def _rotation(element: Element) -> float:
    """Returns the angle in degrees, as CVAT writes it."""
    for attribute in element.iterfind("attributes/attribute"):
        if attribute.findtext("name", "").strip().lower() == "rotation":
            return _number(attribute, "value") or 0
    return _number(element, "rotation") or 0


def _numbers(element: Element, parent: str, *tags: str) -> list[float]:
    """Returns the numbers of all these tags, or none if one is missing."""
    box = element.find(parent)
    values = [] if box is None else [value for tag in tags if (value := _number(box, tag)) is not None]
    return values if len(values) == len(tags) else []


def _without_blank_start(data: bytes) -> bytes:
    return data.removeprefix(codecs.BOM_UTF8).lstrip(b" \t\r\n") or b"<annotation/>"


def _number(element: Element, tag: str) -> float | None:
    try:
        return float(element.findtext(tag, ""))
    except ValueError:
        return None


def _boxes(
    document: _Document | None, labels: dict[str, int], findings: Findings, width: int, height: int
) -> list[RawBox]:
    if document is None:
        return []
    if document.objects and document.size:
        check_size(str(document.path), document.size, width, height, findings)
    return [box._replace(label=labels[name]) for name, box in document.objects]
