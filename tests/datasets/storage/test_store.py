import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from aro_datasets.errors import AroError, MissingObjectError, StoreError
from aro_datasets.storage.store import open_store, read_location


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


def test_reading_from_an_offset(store):
    store.write("log", b"abc")
    assert [store.read_from("log", start) for start in range(4)] == [b"abc", b"bc", b"c", b""]


def test_a_server_without_checksum_trailers_works_and_damaged_uploads_are_sent_again(
    s3_prefix, faulty_s3, tmp_path, monkeypatch
):
    monkeypatch.setenv("AWS_CA_BUNDLE", str(faulty_s3.use_https(tmp_path)))
    monkeypatch.setenv("AWS_ENDPOINT_URL", faulty_s3.url)
    store, faulty_s3.fault = open_store(s3_prefix), "refuses checksums"
    assert store.create("key", b"first")
    assert store.read("key") == b"first"
    faulty_s3.fault = "damages a body"
    store.write("key", b"second")
    assert (store.read("key"), faulty_s3.fault) == (b"second", None)


class SlowMetadata(BaseHTTPRequestHandler):
    """EC2's metadata service, version 2, whose first tokens take longer than botocore waits."""

    def do_PUT(self):
        time.sleep(self.server.delays.pop(0) if self.server.delays else 0)
        self.answer(200, "token")

    def do_GET(self):
        keys = {"AccessKeyId": "testkey", "SecretAccessKey": "testsecret", "Token": ""}
        role = json.dumps(keys | {"Expiration": "2999-01-01T00:00:00Z"})
        allowed = self.headers["x-aws-ec2-metadata-token"] and self.server.has_role
        self.answer(200 if allowed else 401, role if self.path.endswith("/role") else "role")

    def answer(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def metadata(s3_server, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), SlowMetadata) as server:
        server.delays, server.has_role, server.handle_error = [], True, lambda *arguments: None
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", "/dev/null")
        for name in ("AWS_EC2_METADATA_DISABLED", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            monkeypatch.delenv(name)
        yield server
        server.shutdown()


def test_a_slow_fetch_of_the_instance_role_is_tried_again(s3_prefix, metadata):
    metadata.delays = [1.3, 1.3]
    store = open_store(s3_prefix)
    store.write("key", b"data")
    assert (store.read("key"), metadata.delays) == (b"data", [])


def test_a_machine_without_credentials_is_told_soon(s3_prefix, metadata):
    metadata.has_role, began = False, time.monotonic()
    with pytest.raises(StoreError, match="Unable to locate credentials"):
        open_store(s3_prefix).names()
    assert time.monotonic() - began < 60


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
