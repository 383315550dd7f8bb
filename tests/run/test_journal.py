import os
import subprocess
import sys
import time

import msgspec
import pytest

from aro_cluster import api
from aro_cluster.driver.driver import Driver
from aro_cluster.run import heartbeat
from aro_cluster.run.journal import TakenOverError
from aro_cluster.run.records import TrialStarted
from aro_cluster.run.replay import Run
from aro_datasets.dataset.shards import open_dataset
from aro_datasets.errors import AroError
from aro_datasets.storage.store import open_store
from aro_datasets.synthetic import generate
from support import new_run


def start_trial(run):
    run.record(TrialStarted(run.search.ask(), 1, time.time()))


def test_a_second_driver_is_refused_and_a_forced_one_fences_the_first(dataset, store):
    with Driver(new_run(dataset, store.location)) as first:
        start_trial(first.run)
        with pytest.raises(AroError, match="is being run by"):
            Driver(Run.open(store.location))
        with Driver(Run.open(store.location), force=True) as second:
            with pytest.raises(TakenOverError):
                start_trial(first.run)
            start_trial(second.run)
    assert Run.open(store.location).started == second.run.started
    assert heartbeat.live_heartbeat(store, second.record) is None


@pytest.mark.parametrize(
    ("host", "age", "alive"),
    [(None, 0, False), ("elsewhere", 0, True), ("elsewhere", heartbeat.FRESH_SECONDS + 1, False)],
)
def test_an_owner_lives_until_proven_dead_or_silent(dataset, tmp_path, host, age, alive):
    process = subprocess.Popen([sys.executable, "-c", ""])
    process.wait()
    run = new_run(dataset, tmp_path)
    driver = Driver(run).record
    driver = msgspec.structs.replace(driver, pid=process.pid, host=host or driver.host)
    beat = heartbeat.Heartbeat(time.time(), 1, [])
    run.store.write(heartbeat.heartbeat_key(driver), msgspec.json.encode(beat))
    os.utime(run.store.locate(heartbeat.heartbeat_key(driver)), (time.time() - age,) * 2)
    assert bool(heartbeat.live_heartbeat(run.store, driver)) == alive


@pytest.mark.parametrize("fault", ["ignores conditions", "refuses conditions"])
def test_a_server_that_cannot_fence_a_driver_is_refused(dataset, scenes, s3_prefix, faulty_s3, monkeypatch, fault):
    store = new_run(dataset, f"{s3_prefix}/old").store
    before, faulty_s3.fault = (store.names(), store.names("journal")), fault
    monkeypatch.setenv("AWS_ENDPOINT_URL", faulty_s3.url)
    with pytest.raises(AroError, match="honours If-None-Match"), Driver(Run.open(store.location)):
        pass
    with pytest.raises(AroError, match="honours If-None-Match"):
        api.search(out=f"{s3_prefix}/new", data=scenes)
    assert (store.names(), store.names("journal")) == before
    assert open_store(s3_prefix).names() == ["old"]


def test_a_lost_reply_is_not_taken_for_another_driver(dataset, store, monkeypatch):
    run = new_run(dataset, store.location)
    create = run.store.create
    monkeypatch.setattr(run.store, "create", lambda key, data: create(key, data) and create(key, data))
    start_trial(run)
    assert list(Run.open(store.location).started) == [0]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-9], "00000001.json is damaged"),
        (lambda data: data.replace(b'"seed":1', b'"seed":2'), "wrong checksum"),
        (lambda data: data.replace(b'"version":', b'"version":9'), "Upgrade"),
        (lambda data: None, "00000001.json is missing"),
    ],
)
def test_damage_is_named(dataset, tmp_path, damage, message):
    run = new_run(dataset, tmp_path)
    start_trial(run)
    start_trial(run)
    record = tmp_path / "journal/00000001.json"
    data = damage(record.read_bytes())
    record.write_bytes(data) if data else record.unlink()
    with pytest.raises(AroError, match=message):
        Run.open(str(tmp_path))


def test_the_same_search_reopens_and_another_is_refused(dataset, store, tmp_path):
    same = {"space": {"lr": {"high": 0.01}}, "budget": 5}
    start_trial(new_run(dataset, store.location, **same))
    assert list(new_run(dataset, store.location, slots=3, **same).started) == [0]
    generate(tmp_path / "other", train=2, val=2, size=64)
    with pytest.raises(AroError) as refusal:
        new_run(
            open_dataset(str(tmp_path / "other")), store.location, space={"lr": {"high": 0.02}}, budget=5, seed=1
        )
    for difference in ("space.lr.high: was 0.01, is now 0.02", "seed: was 0, is now 1", "data: "):
        assert difference in str(refusal.value)
    assert open_dataset(store.locate("data")).summary.fingerprint == dataset.summary.fingerprint


def test_a_place_with_other_files_is_refused(dataset, store):
    store.write("notes.txt", b"mine")
    with pytest.raises(AroError, match="other files"):
        new_run(dataset, store.location)
    assert store.names() == ["notes.txt"]
