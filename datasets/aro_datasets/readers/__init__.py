"""A reader turns one layout of files into a `Listing`. Checking and counting are shared."""

from pathlib import Path

from aro_datasets.checks import Findings
from aro_datasets.errors import AroError
from aro_datasets.readers import voc, yolo
from aro_datasets.readers.listing import Listing, subfolders


def list_dataset(source: Path, findings: Findings) -> Listing:
    """Recognise the dataset at `source`, or in its one subfolder that holds any."""
    if not source.exists():
        raise AroError(f"{source} does not exist. Give a dataset's folder, its data.yaml, or a shard location.")
    for places in ([source], subfolders(source)):
        found = [(reader, place) for place in places for reader in (yolo, voc) if reader.recognises(place)]
        if len({place for _, place in found}) > 1:
            names = ", ".join(sorted({place.name for _, place in found}))
            raise AroError(f"{source} holds several datasets ({names}). Give the folder of one.")
        if found:
            reader, place = found[0]
            return reader.read(place, findings)
    raise AroError(
        f"Found no dataset in {source}. Expected YOLO (a data.yaml or classes.txt, with images and labels), "
        "Pascal VOC (Annotations and JPEGImages folders), or shards (a manifest.json)."
    )
