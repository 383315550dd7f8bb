"""A reader turns one layout of files into a `Listing`. Checking and counting are shared."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import ModuleType

from aro_datasets.checks import Findings, RawBox
from aro_datasets.errors import AroError
from aro_datasets.markers import UserFiles
from aro_datasets.readers import coco, voc, yolo
from aro_datasets.readers.files import looking_at, split_named, subfolders
from aro_datasets.readers.listing import Entry, Listing, ReadBoxes

_DEEPEST_ROOT = 3


def list_dataset(source: Path, findings: Findings) -> Listing:
    """Recognise the dataset at `source`, or join those in its subfolders."""
    if not source.exists():
        raise AroError(f"{source} does not exist. Give a dataset's folder or file, or a shard location.")
    for with_yolo in (False, True):  # Our YOLO copies count only where they are all that there is.
        with looking_at(UserFiles(source, with_yolo=with_yolo)):
            listings = {root: reader.read(root, findings) for reader, root in list(_roots(source, _DEEPEST_ROOT))}
        if listings:
            return next(iter(listings.values())) if len(listings) == 1 else _joined(listings, source, findings)
    raise AroError(
        f"Found no dataset in {source}. Expected YOLO (a data.yaml or a names file, with images and labels), "
        "COCO (a JSON file with images and categories), Pascal VOC (XML files), or shards (a manifest.json)."
    )


def _roots(place: Path, depth: int) -> Iterator[tuple[ModuleType, Path]]:
    readers = [reader for reader in (yolo, voc, coco) if reader.recognises(place)]
    if len(readers) > 1 and readers[0] is yolo and not yolo.has_labels(place):
        del readers[0]  # Labelling tools leave a list of classes beside any format.
    if readers:
        yield readers[0], place
    elif depth:
        for folder in subfolders(place):
            yield from _roots(folder, depth - 1)


def _joined(listings: dict[Path, Listing], source: Path, findings: Findings) -> Listing:
    """Classes are matched by name. A root named as a split, with no splits of its own, is that split."""
    classes = list(dict.fromkeys(name for each in listings.values() for name in each.classes))
    formats = sorted({each.format for each in listings.values()})
    classes = sorted(classes) if formats == ["voc"] else classes
    splits: dict[str, list[Entry]] = {}
    for root, listing in listings.items():
        own = next(filter(None, map(split_named, root.relative_to(source).parts)), None)
        if not own:
            findings.note("datasets in subfolders, joined into one", root)
        labels = [classes.index(name) for name in listing.classes]
        for split, entries in listing.splits.items():
            joined = splits.setdefault(own if own and list(listing.splits) == ["train"] else split, [])
            joined += [Entry(each.image, partial(_relabelled, each.read_boxes, labels)) for each in entries]
    return Listing("+".join(formats), classes, splits)


def _relabelled(read_boxes: ReadBoxes, labels: list[int], width: int, height: int) -> list[RawBox]:
    return [box._replace(label=labels[box.label]) for box in read_boxes(width, height)]
