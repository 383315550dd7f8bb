import hashlib
import json
import multiprocessing
import shutil
import time

import numpy as np
import pytest

from aro_datasets.dataset import shards
from aro_datasets.dataset.shards import open_dataset, write_shards
from aro_datasets.dataset.yolo_folder import CachedYolo
from aro_datasets.errors import AroError
from aro_datasets.storage.cache import cache_folder, fetch, make_room, publish
from aro_datasets.storage.store import FolderStore, open_store


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ARO_CACHE_DIR", str(tmp_path / "cache"))


def test_shards_hold_the_dataset_and_leave_the_source_alone(scenes, store, monkeypatch):
    def snapshot():
        return {path: path.is_file() and path.read_bytes() for path in scenes.rglob("*")}

    monkeypatch.setattr(shards, "SHARD_BYTES", 20_000)
    before, source = snapshot(), open_dataset(str(scenes))
    write_shards(source, store)
    sharded = open_dataset(store.location)
    assert len(sharded.manifest.shards["train"]) > 2
    assert (sharded.summary.fingerprint, sharded.summary.splits) == (
        source.summary.fingerprint,
        source.summary.splits,
    )
    for split in ("train", "val"):
        for ours, theirs in zip(sharded.samples(split), source.samples(split), strict=True):
            assert (ours.name, ours.image) == (theirs.name, theirs.image)
            for field in ("width", "height", "boxes", "labels", "crowd"):
                np.testing.assert_array_equal(getattr(ours.annotation, field), getattr(theirs.annotation, field))
    for name in store.names("shards"):
        assert name == hashlib.sha256(store.read(f"shards/{name}")).hexdigest() + ".parquet"
    assert snapshot() == before


def test_the_fingerprint_follows_content_and_not_place(scenes, dataset, tmp_path):
    copy = shutil.copytree(scenes, tmp_path / "copy")
    assert open_dataset(str(copy)).summary.fingerprint == dataset.summary.fingerprint
    (copy / "val/labels/0000.txt").write_text("0 0.5 0.5 0.1 0.1")
    assert open_dataset(str(copy)).summary.fingerprint != dataset.summary.fingerprint


def test_an_interrupted_upload_has_no_manifest_and_can_be_repeated(dataset, store):
    def interrupt(count):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_shards(dataset, store, interrupt)
    assert store.names() == ["shards"]
    assert len(list(write_shards(dataset, store).samples("val"))) == 8


def test_other_files_are_never_overwritten(dataset, store):
    store.write("manifest.json", b"{}")
    with pytest.raises(AroError, match="other files"):
        write_shards(dataset, store)
    assert store.read("manifest.json") == b"{}"


def test_a_damaged_shard_is_named_and_sharding_again_repairs_it(dataset, store):
    sharded = write_shards(dataset, store)
    key = sharded.manifest.shards["val"][0]
    store.write(key, store.read(key)[:-1])
    with pytest.raises(AroError, match=f"{key} is damaged"):
        list(sharded.samples("val"))
    assert len(list(write_shards(dataset, store).samples("val"))) == 8


def test_a_newer_format_is_refused(dataset, store):
    write_shards(dataset, store)
    store.write("manifest.json", json.dumps({"aro_shards": 2}).encode())
    with pytest.raises(AroError, match="Upgrade"):
        open_dataset(store.location)


class SlowCountingStore(FolderStore):
    def read(self, key):
        with (self.root / "reads").open("a") as log:
            log.write("x")
        time.sleep(0.5)
        return super().read(key)


def test_processes_that_start_together_download_once(tmp_path):
    key, store = publish(FolderStore(tmp_path), "shards", b"payload", ".bin"), SlowCountingStore(tmp_path)
    readers = [multiprocessing.get_context("fork").Process(target=fetch, args=(store, key)) for _ in range(4)]
    for reader in readers:
        reader.start()
    for reader in readers:
        reader.join()
    assert [reader.exitcode for reader in readers] == [0] * 4
    assert (tmp_path / "reads").read_text() == "x"


def test_a_damaged_cache_file_is_fetched_again(store):
    key = publish(store, "shards", b"payload", ".bin")
    fetch(store, key)
    (cached,) = cache_folder().rglob("*.bin")
    cached.write_bytes(b"paYload")
    assert (fetch(store, key), cached.read_bytes()) == (b"payload", b"payload")


def test_a_repeated_upload_neither_sends_nor_fetches_finished_shards(dataset, s3_prefix, faulty_s3, monkeypatch):
    def interrupt(count):
        raise KeyboardInterrupt

    monkeypatch.setattr(shards, "SHARD_BYTES", 20_000)
    with pytest.raises(KeyboardInterrupt):
        write_shards(dataset, open_store(s3_prefix), interrupt)
    finished = open_store(s3_prefix).names("shards")
    monkeypatch.setenv("AWS_ENDPOINT_URL", faulty_s3.url)
    write_shards(dataset, open_store(s3_prefix))
    assert {method for method, path in faulty_s3.forwarded if path.endswith(tuple(finished))} == {"HEAD"}


def test_a_cached_yolo_folder_is_repaired_and_evicted_only_when_unused(dataset, monkeypatch):
    folder = CachedYolo(dataset)
    label = next(folder.data_yaml.parent.glob("labels/val/*"))
    sound = label.read_text()
    label.write_text("0 0.5 0.5 1 1")
    CachedYolo(dataset)
    monkeypatch.setenv("ARO_CACHE_LIMIT", "0")
    make_room(0)
    assert label.read_text() == sound
    del folder
    make_room(0)
    assert not label.exists()
