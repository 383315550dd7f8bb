"""A new format needs only a reader, and its place in the list."""

from aro_datasets.dataset.shards import open_dataset
from aro_datasets.readers import discovery
from aro_datasets.readers.checks import RawBox
from aro_datasets.readers.files import child, files_in
from aro_datasets.readers.listing import Entry, Listing, Reader
from aro_datasets.synthetic import generate


class WholeImageReader(Reader):
    def recognises(self, source):
        return child(source, "species.lst") is not None

    def read(self, source, findings):
        entries = [
            Entry(image, lambda width, height: [RawBox("", 0, (0, 0, width, height))])
            for image in files_in(source, {".jpg"})
        ]
        return Listing("whole", (source / "species.lst").read_text().split(), {"train": entries})


def test_a_new_reader_gets_discovery_joining_and_checks(tmp_path, monkeypatch):
    generate(tmp_path / "scenes", train=3, val=2, size=64)
    for split, species in (("train", "cod"), ("val", "eel")):
        folder = (tmp_path / "scenes" / split / "images").rename(tmp_path / "scenes" / f"{split}_set")
        (folder / "species.lst").write_text(species)
    (tmp_path / "scenes/data.yaml").unlink()
    monkeypatch.setattr(discovery, "READERS", [*discovery.READERS, WholeImageReader()])
    summary = open_dataset(str(tmp_path / "scenes")).summary
    assert (summary.format, summary.classes, summary.errors) == ("whole", ["cod", "eel"], [])
    assert [split.boxes_per_class for split in summary.splits.values()] == [[3, 0], [0, 2]]
