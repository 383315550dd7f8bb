import gc
import os
import shutil
import time
from types import SimpleNamespace

import numpy as np
import pytest

from aro_datasets.dataset import decoded, yolo_folder
from aro_datasets.dataset.decoded import DecodedSplit
from aro_datasets.errors import StoreError
from aro_datasets.images import decode
from aro_datasets.storage import cache
from aro_datasets.storage.cache import cache_folder


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ARO_CACHE_DIR", str(tmp_path / "cache"))


def cached():
    return {int(path.stem.rpartition("-")[2]): path for path in cache_folder().glob("objects/[!.]*")}


def test_a_split_is_decoded_once_a_machine(dataset, monkeypatch):
    DecodedSplit(dataset, "val", 96)
    monkeypatch.setattr(decoded, "decode", None)
    split = DecodedSplit(dataset, "val", 96)
    shutil.rmtree(cache_folder())
    for sample, pixels, annotation in zip(dataset.samples("val"), split.mapped(), split.annotations, strict=True):
        original = decode(sample.image, sample.name)
        np.testing.assert_array_equal(pixels[: original.shape[0], : original.shape[1]], original)
        np.testing.assert_array_equal(annotation.boxes, sample.annotation.boxes)
        np.testing.assert_array_equal(annotation.labels, sample.annotation.labels)


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: b"", lambda data: b"x" + data[1:]])
def test_a_damaged_or_unfinished_file_is_made_again(dataset, damage):
    DecodedSplit(dataset, "val", 64)
    sound = cached()[64].read_bytes()
    cached()[64].write_bytes(damage(sound))
    DecodedSplit(dataset, "val", 64)
    assert cached()[64].read_bytes() == sound


@pytest.mark.parametrize(
    ("module", "use"),
    [(decoded, lambda dataset: DecodedSplit(dataset, "val", 64)), (yolo_folder, yolo_folder.CachedYolo)],
)
def test_an_unchanged_entry_is_read_again_only_after_a_day_or_a_restart(dataset, monkeypatch, module, use):
    use(dataset)
    readings, is_sound, wall, uptime = [], module._is_sound, time.time, time.monotonic
    monkeypatch.setattr(module, "_is_sound", lambda path: readings.append(path) or is_sound(path))

    def readings_after(seconds, seconds_up):
        clock = SimpleNamespace(time=lambda: wall() + seconds, monotonic=lambda: uptime() + seconds_up)
        monkeypatch.setattr(cache, "time", clock)
        readings.clear()
        use(dataset)
        use(dataset)
        return len(readings)

    assert readings_after(3600, 3600) == 0
    assert readings_after(25 * 3600, 25 * 3600) == 1
    assert readings_after(25 * 3600 + 60, 0) == 1
    with monkeypatch.context() as elsewhere:  # Another machine shares the home folder.
        elsewhere.setattr(cache.socket, "gethostname", lambda: "other")
        assert readings_after(25 * 3600 + 60, 999) == 1
    assert readings_after(25 * 3600 + 60, 0) == 0


def test_the_cache_evicts_the_oldest_file_that_is_not_in_use(dataset, monkeypatch):
    in_use = DecodedSplit(dataset, "val", 64)
    for imgsz in (96, 128):
        DecodedSplit(dataset, "val", imgsz)
    gc.collect()
    for imgsz, path in cached().items():
        os.utime(path.with_name(f".{path.name}.checked"), (imgsz, imgsz))
    monkeypatch.setenv("ARO_CACHE_LIMIT", f"{1_200_000 / 2**30:.9f}")
    DecodedSplit(dataset, "val", 160)
    assert set(cached()) == {in_use.shape[1], 128, 160}


def test_a_disk_that_is_too_small_is_named_before_any_decoding(dataset, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: shutil._ntuple_diskusage(9, 8, 1))
    with pytest.raises(StoreError, match="ARO_CACHE_DIR"):
        DecodedSplit(dataset, "val", 64)
    assert not cached()
