"""Pascal VOC: Annotations/*.xml, JPEGImages and ImageSets/Main."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException, ElementTree

from aro_datasets.checks import Findings, RawBox
from aro_datasets.dataset import SPLIT_NAMES
from aro_datasets.errors import AroError
from aro_datasets.images import IMAGE_SUFFIXES
from aro_datasets.readers.listing import Entry, Listing, child, files_under
from aro_datasets.text import read_lines


@dataclass(frozen=True)
class _Document:
    path: Path
    size: tuple[float, float] | None
    objects: list[tuple[str, RawBox]]
    """Each box with its class name: labels are numbered once every file is read."""


def recognises(source: Path) -> bool:
    annotations = child(source, "annotations")
    return bool(annotations and child(source, "jpegimages", "images") and files_under(annotations, {".xml"}))


def read(source: Path, findings: Findings) -> Listing:
    images = _by_stem(source, ("jpegimages", "images"), IMAGE_SUFFIXES)
    files = _by_stem(source, ("annotations",), frozenset({".xml"}))
    splits = _stems_by_split(source, images, findings) or {"train": list(images)}
    listed = {stem for stems in splits.values() for stem in stems}
    for stem, path in files.items():
        if stem not in listed:
            findings.note("annotations of no listed image, left out", path)
    for stem in sorted(listed - set(files)):
        findings.note("images without a label file, taken as backgrounds", images[stem])
    documents = {stem: _parse(path, findings) for stem, path in files.items() if stem in listed}
    classes = sorted({name for document in documents.values() for name, _ in document.objects})
    labels = {name: label for label, name in enumerate(classes)}
    entries = {
        split: [Entry(images[stem], partial(_boxes, documents.get(stem), labels)) for stem in stems]
        for split, stems in splits.items()
    }
    return Listing("voc", classes, entries)


def _by_stem(source: Path, folder_names: tuple[str, ...], suffixes: frozenset[str]) -> dict[str, Path]:
    folder = child(source, *folder_names)
    assert folder is not None
    paths: dict[str, Path] = {}
    for path in files_under(folder, suffixes):
        other = paths.setdefault(path.relative_to(folder).with_suffix("").as_posix(), path)
        if other != path:
            raise AroError(f"{other} and {path} differ only in their ending. Remove or rename one.")
    return paths


def _stems_by_split(source: Path, images: dict[str, Path], findings: Findings) -> dict[str, list[str]]:
    sets = child(source, "imagesets")
    folder = sets and (child(sets, "main") or sets)

    def listed(*names: str) -> list[str]:
        file = folder and child(folder, *(f"{name}.txt" for name in names))
        stems = []
        for number, line in read_lines(file) if file else []:
            stem = line if line in images else line.rpartition(".")[0]
            if stem in images:
                stems.append(stem)
            else:
                findings.errors.append(f"{file}:{number}: there is no image called {line!r}.")
        return list(dict.fromkeys(stems))

    splits = {split: listed(*aliases) for split, aliases in SPLIT_NAMES.items()}
    if not splits["train"]:
        held_out = {*splits["val"], *splits["test"]}
        splits["train"] = [stem for stem in listed("trainval") or images if stem not in held_out]
    return {split: stems for split, stems in splits.items() if stems}


def _parse(path: Path, findings: Findings) -> _Document:
    try:
        root = ElementTree.fromstring(path.read_bytes().strip(b" \t\r\n") or b"<annotation/>")
    except (ParseError, DefusedXmlException, ValueError, LookupError) as error:
        findings.errors.append(f"{path}: not readable as XML ({error}).")
        return _Document(path, None, [])
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    objects = []
    for number, element in enumerate(root.findall("object"), 1):
        where = f"{path}: object {number}"
        name = element.findtext("name", "").strip()
        left, top, right, bottom = (_number(element, f"bndbox/{tag}") for tag in ("xmin", "ymin", "xmax", "ymax"))
        if not name or left is None or top is None or right is None or bottom is None:
            findings.errors.append(f"{where}: needs a name, and a bndbox with numbers for xmin, ymin, xmax, ymax.")
            continue
        difficult = element.findtext("difficult", "").strip().lower() in ("1", "true")
        if difficult:
            findings.note("difficult objects, neither trained on nor scored", where)
        objects.append((name, RawBox(where, -1, (left, top, right, bottom), difficult)))
    width, height = _number(root, "size/width"), _number(root, "size/height")
    return _Document(path, (width, height) if width and height else None, objects)


def _number(element: Element, tag: str) -> float | None:
    try:
        return float(element.findtext(tag, ""))
    except ValueError:
        return None


def _boxes(document: _Document | None, labels: dict[str, int], width: int, height: int) -> list[RawBox]:
    if document is None:
        return []
    if document.objects and document.size and document.size != (width, height):
        raise AroError(
            f"{document.path}: labelled at {document.size[0]:g}x{document.size[1]:g}, but the image is "
            f"{width}x{height}. It was resized or rotated after labelling, or <size> is wrong."
        )
    return [box._replace(label=labels[name]) for name, box in document.objects]
