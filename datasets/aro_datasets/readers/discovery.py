"""Finds the datasets at a path, has the right reader list each, and joins them."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from aro_datasets.decoding.file_types import IMAGE_SUFFIXES
from aro_datasets.errors import AroError
from aro_datasets.readers.checks import Findings, RawBox
from aro_datasets.readers.files import files_in, reading, subfolders, survey
from aro_datasets.readers.foreign import other_input, other_labels, unlabelled_images
from aro_datasets.readers.formats import EXPECTED, READERS
from aro_datasets.readers.listing import Entry, Listing, ReadBoxes, Reader
from aro_datasets.readers.pairing import label_stems
from aro_datasets.readers.split_names import split_named
from aro_datasets.text import folded

_DEEPEST_ROOT = 3
_Roots = dict[Path, Reader]


def list_dataset(source: Path, findings: Findings) -> Listing:
    """Lists the dataset at `source`, or joins those in its subfolders."""
    if not source.exists():
        raise AroError(f"{source} does not exist. Give a dataset's folder or file, or a shard location.")
    for with_yolo in (False, True):  # Our YOLO copies count only where they are all that there is.
        with reading(source, with_yolo=with_yolo) as seen:
            if listing := _read(source, findings):
                for folder in seen.skipped_yolo_copies():
                    findings.note("folders that `aro data yolo` wrote, left out unless given alone", folder)
                return listing
    with reading(source):
        instead = other_input(files := survey(source)) or unlabelled_images(files)
    raise AroError(f"Found no dataset in {source}. {instead or EXPECTED}")


def _read(source: Path, findings: Findings) -> Listing | None:
    roots = _roots(source, _DEEPEST_ROOT, READERS) or _root_by_labels(source)
    listings = {root: reader.read(root, findings) for root, reader in roots.items()}
    if listings and not _labelled(listings):
        strict = [reader for reader in READERS if not reader.recognises_class_lists]
        for others in (_roots(source, _DEEPEST_ROOT, strict), _root_by_labels(source)):
            if others and others != roots and not _labelled(listings):
                findings.clear()
                listings = {root: reader.read(root, findings) for root, reader in others.items()}
        if not _labelled(listings):
            _name_other_input(source, findings)
    if not listings:
        return None
    _note_left_out(source, set(listings), findings)
    if len(listings) > 1:
        return _joined(listings, source, findings)
    ((root, listing),) = listings.items()
    return replace(listing, splits=_own_splits(listing, root, source))


def _labelled(listings: dict[Path, Listing]) -> bool:
    return any(listing.labelled for listing in listings.values())


def _name_other_input(source: Path, findings: Findings) -> None:
    """Says what a dataset without labels holds instead. Beside a file that was given, only labels count."""
    message = other_input(survey(source)) if source.is_dir() else other_labels(survey(source.parent))
    if message and message not in findings.errors:
        findings.errors.insert(0, message)


def _roots(place: Path, depth: int, readers: list[Reader]) -> _Roots:
    """Finds the topmost places that a reader recognises, down to `depth` levels below."""
    found = [reader for reader in readers if reader.recognises(place)]
    while len(found) > 1 and not found[0].has_labels(place):
        del found[0]
    if found:
        return {place: found[0]}
    below = (_roots(folder, depth - 1, readers) for folder in (subfolders(place) if depth else []))
    return {root: reader for roots in below for root, reader in roots.items()}


def _root_by_labels(source: Path) -> _Roots:
    """Finds a dataset that nothing describes, by label files that are named as images are."""
    files = survey(source)
    images = [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]
    stems = {folded(stem) for image in images for stem in label_stems(image)}
    named = [file for file in files if folded(file.stem) in stems]
    for reader in reversed(READERS):  # YOLO's rows of numbers are the weakest sign.
        if any(map(reader.is_label_file, named)):
            return {_without_wrapping(source): reader}
    return {}


def _without_wrapping(folder: Path) -> Path:
    """Descends through folders that hold nothing of a dataset but one other folder, as an archive leaves them."""
    suffixes = IMAGE_SUFFIXES.union(*(reader.suffixes for reader in READERS))
    while len(inner := subfolders(folder)) == 1 and not (files_in(folder, suffixes) or split_named(inner[0].name)):
        folder = inner[0]
    return folder


def _note_left_out(source: Path, roots: set[Path], findings: Findings) -> None:
    """Notes the folders beside the datasets that hold images and labels of their own."""
    above = {folder for root in roots for folder in root.parents if folder.is_relative_to(source)}
    for folder in sorted({each for parent in above for each in subfolders(parent)} - above - roots):
        files = survey(folder)
        if any(file.suffix.lower() in IMAGE_SUFFIXES for file in files):
            if other := other_labels(files):
                findings.note("folders with labels in another format, left out", other)
            elif _root_by_labels(folder):
                findings.note("folders with labels in another layout, left out unless given alone", folder)


def _split_of_root(root: Path, source: Path) -> str | None:
    return next(filter(None, map(split_named, root.relative_to(source).parts)), None)


def _own_splits(listing: Listing, root: Path, source: Path) -> dict[str, list[Entry]]:
    """Returns a listing's splits. A root that is named as a split, and has none of its own, is that split."""
    own = _split_of_root(root, source)
    return {own: listing.splits["train"]} if own and list(listing.splits) == ["train"] else listing.splits


def _joined(listings: dict[Path, Listing], source: Path, findings: Findings) -> Listing:
    """Joins several datasets into one, matching their classes by name."""
    classes = list(dict.fromkeys(name for each in listings.values() for name in each.classes))
    formats = sorted({each.format for each in listings.values()})
    if not any(each.numbers_classes for each in listings.values()):
        classes.sort()
    splits: dict[str, list[Entry]] = {}
    for root, listing in listings.items():
        if not _split_of_root(root, source):
            findings.note("datasets in subfolders, joined into one", root)
        labels = [classes.index(name) for name in listing.classes]
        for split, entries in _own_splits(listing, root, source).items():
            joined = splits.setdefault(split, [])
            joined += [Entry(each.image, partial(_relabelled, each.read_boxes, labels)) for each in entries]
    return Listing("+".join(formats), classes, splits)


def _relabelled(read_boxes: ReadBoxes, labels: list[int], width: int, height: int) -> list[RawBox]:
    return [box._replace(label=labels[box.label]) for box in read_boxes(width, height)]
