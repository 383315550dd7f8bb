from concurrent.futures import ThreadPoolExecutor

import pytest

from aro_datasets.errors import AroError, MissingObjectError, StoreError
from aro_datasets.store import open_store, read_location


def test_write_read_list_delete(store):
    assert store.names() == []
    store.write("a/b ü.bin", b"old")
    store.write("a/b ü.bin", b"new")
    store.write("c", b"")
    assert (store.read("a/b ü.bin"), read_location(store.locate("a/b ü.bin"))) == (b"new", b"new")
    assert (store.names(), store.names("a")) == (["a", "c"], ["b ü.bin"])
    store.delete("c")
    store.delete("c")
    with pytest.raises(MissingObjectError):
        store.read("c")


def test_exactly_one_racing_create_wins(store):
    with ThreadPoolExecutor(8) as pool:
        wins = list(pool.map(lambda index: store.create("key", bytes([index]) * 10_000), range(8)))
    assert sum(wins) == 1
    assert store.read("key") == bytes([wins.index(True)]) * 10_000


def test_listing_goes_past_one_page(s3_prefix):
    store, names = open_store(s3_prefix), [f"{index:04d}" for index in range(1010)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: store.write(f"many/{name}", b""), names))
    assert store.names("many") == names


def test_a_missing_bucket_is_not_a_missing_key(s3_server):
    with pytest.raises(StoreError, match="NoSuchBucket"):
        open_store("s3://absent/run").read_optional("key")


@pytest.mark.parametrize("location", ["gs://bucket/x", "s3://key:hunter2@bucket/x"])
def test_bad_locations_are_refused_without_echoing_secrets(location):
    with pytest.raises(AroError) as refusal:
        open_store(location)
    assert "hunter2" not in str(refusal.value)
