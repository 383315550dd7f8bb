"""Pascal VOC: Annotations/*.xml, JPEGImages and ImageSets/Main, or XML files beside the images."""

import codecs
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException, ElementTree

from aro_datasets.checks import Findings, RawBox
from aro_datasets.dataset import SPLIT_NAMES
from aro_datasets.errors import AroError
from aro_datasets.images import IMAGE_SUFFIXES
from aro_datasets.readers.files import IMAGE_FOLDERS, child, files_in, files_under, folded, split_of_path
from aro_datasets.readers.listing import Entry, Listing, refuse_other_size
from aro_datasets.text import MAX_LABEL_BYTES, MAX_LIST_BYTES, read_lines, read_within

_XML_FOLDERS = ("annotations", "annotation", "xml", "xmls", "labels")


@dataclass(frozen=True)
class _Document:
    path: Path
    size: tuple[float, float] | None
    objects: list[tuple[str, RawBox]]
    """Each box with its class name: labels are numbered once every file is read."""


def recognises(source: Path) -> bool:
    return _folders(source) is not None


def _folders(source: Path) -> tuple[Path, Path] | None:
    """That of the images, and that of the XML files."""
    images, annotations = child(source, "jpegimages", *IMAGE_FOLDERS), child(source, *_XML_FOLDERS)
    if images and annotations and files_under(annotations, {".xml"}):
        return images, annotations
    stems = {path.stem for path in files_in(source, {".xml"})}
    return (
        (source, source)
        if stems and any(path.stem in stems for path in files_in(source, IMAGE_SUFFIXES))
        else None
    )


def read(source: Path, findings: Findings) -> Listing:
    folders = _folders(source)
    assert folders
    images, files = _by_stem(folders[0], IMAGE_SUFFIXES), _by_stem(folders[1], frozenset({".xml"}))
    spelled = {folded(stem): stem for stem in images}
    files = {stem if stem in images else spelled.get(folded(stem), stem): path for stem, path in files.items()}
    splits = _stems_by_split(source, images, findings) or {"train": list(images)}
    if list(splits) == ["train"]:
        splits = _by_folder(splits["train"])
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


def _by_stem(folder: Path, suffixes: frozenset[str]) -> dict[str, Path]:
    paths: dict[str, Path] = {}
    for path in files_under(folder, suffixes):
        other = paths.setdefault(path.relative_to(folder).with_suffix("").as_posix(), path)
        if other != path:
            raise AroError(f"{other} and {path} differ only in their ending. Remove or rename one.")
    return paths


def _by_folder(stems: list[str]) -> dict[str, list[str]]:
    """As with images/train and images/val."""
    splits: dict[str, list[str]] = {}
    for stem in stems:
        splits.setdefault(split_of_path(Path(stem)) or "train", []).append(stem)
    return splits


def _stems_by_split(source: Path, images: dict[str, Path], findings: Findings) -> dict[str, list[str]]:
    sets = child(source, "imagesets")
    folder = sets and (child(sets, "main") or sets)

    spelled = {folded(stem): stem for stem in images}

    def listed(*names: str) -> list[str]:
        file = folder and child(folder, *(f"{name}.txt" for name in names))
        stems = []
        for number, line in read_lines(file, MAX_LIST_BYTES) if file else []:
            bare = line.rpartition(".")[0]
            stem = next((each for each in (line, bare) if each in images), None)
            if stem := stem or spelled.get(folded(line)) or spelled.get(folded(bare)):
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


def _without_blank_start(data: bytes) -> bytes:
    return data.removeprefix(codecs.BOM_UTF8).lstrip(b" \t\r\n") or b"<annotation/>"


def _number(element: Element, tag: str) -> float | None:
    try:
        return float(element.findtext(tag, ""))
    except ValueError:
        return None


def _boxes(document: _Document | None, labels: dict[str, int], width: int, height: int) -> list[RawBox]:
    if document is None:
        return []
    if document.objects and document.size:
        refuse_other_size(str(document.path), document.size, width, height)
    return [box._replace(label=labels[name]) for name, box in document.objects]
