"""What another machine sees of a run: its state, its log and how its driver ended."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import msgspec
import pytest

from aro_cluster import launching
from aro_cluster.driver import stopping
from aro_cluster.driver.driver import Driver
from aro_cluster.driver.lease import StopRequested
from aro_cluster.results.status import current_status
from aro_cluster.run import log
from aro_cluster.run.heartbeat import heartbeat_key
from aro_cluster.run.replay import Run
from aro_cluster.run.submissions import Submission, submission_key
from aro_datasets.errors import AroError
from support import invoke, new_run, wait_for


@pytest.fixture(autouse=True)
def _quick_following(monkeypatch):
    monkeypatch.setattr(log, "_FOLLOW_SECONDS", 0.02)


def shift_clock(monkeypatch, seconds, real=time.time):
    monkeypatch.setattr(time, "time", lambda: real() + seconds)


@pytest.mark.parametrize("ahead", [1000, -1000])
def test_clocks_that_differ_change_no_decision(dataset, store, monkeypatch, ahead):
    run = new_run(dataset, store.location)
    driver = Driver(run)
    store.write(submission_key(driver.record.id), msgspec.json.encode(Submission(driver.record, False)))
    beat = driver.progress.heartbeat()
    driver.progress.heartbeat = lambda: beat
    shift_clock(monkeypatch, ahead)
    assert current_status(run).state == "submitted"
    with ThreadPoolExecutor() as pool:
        with driver:
            assert current_status(Run.open(store.location)).state == "running"
            assert not log.Activity(store).has_ended()
            with pytest.raises(AroError, match="is being run by"):
                Driver(Run.open(store.location))
            assert abs(store.read_with_age(heartbeat_key(driver.record))[1]) < 30
            stopped = pool.submit(stopping.stop, Run.open(store.location))
            wait_for(lambda: driver.lease.stop_requested, 20)
        assert stopped.result()


def test_a_driver_that_only_seems_dead_is_asked_to_stop_too(dataset, tmp_path, monkeypatch):
    monkeypatch.setattr("aro_cluster.run.heartbeat.FRESH_SECONDS", -2)
    with Driver(new_run(dataset, tmp_path)) as driver:
        assert not stopping.stop(Run.open(str(tmp_path)))
        wait_for(lambda: driver.lease.stop_requested, 20)


def test_logs_are_in_the_order_of_their_drivers_whatever_the_clocks(dataset, store, monkeypatch):
    new_run(dataset, store.location)
    store.write("logs/20990101T000000.000000-old.txt", b"from an earlier release\n")
    for words, ahead in (("first", 1000), ("second", -1000)):
        shift_clock(monkeypatch, ahead)
        with Driver(Run.open(store.location)) as driver:
            driver.log.add(words)
    lines = invoke("logs", store.location).stdout.splitlines()
    assert [line.split()[-1] for line in lines] == ["release", "first", "second"]


def test_following_costs_two_small_requests_a_turn_however_long_the_log(
    dataset, s3_prefix, faulty_s3, monkeypatch
):
    lines, turns = [], []
    with Driver(new_run(dataset, s3_prefix)) as driver:
        driver.log.add("x" * 1_000_000)
        wait_for(lambda: driver.run.store.names("logs"))
        monkeypatch.setenv("AWS_ENDPOINT_URL", faulty_s3.url)
        store = Run.open(s3_prefix).store
        activity = log.Activity(store)

        def is_over():
            turns.append((len(faulty_s3.forwarded), faulty_s3.bytes_fetched))
            if len(turns) == 5:
                driver.log.add("naïve news")
            return activity.has_ended()

        follower = threading.Thread(target=log.LogReader(store).follow, args=(lines.append, is_over))
        follower.start()
        wait_for(lambda: len(lines) == 2 and len(turns) > 21)
    follower.join()
    assert [line.split("Z  ")[1][:10] for line in lines] == ["x" * 10, "naïve news"]
    assert turns[21][0] - turns[1][0] <= 2 * 20 + 4
    assert turns[21][1] - turns[1][1] < 20_000


@pytest.mark.parametrize(
    ("ending", "raised"),
    [
        (StopRequested(), StopRequested),
        (KeyboardInterrupt(), KeyboardInterrupt),
        (AroError("Two\nlines"), AroError),
    ],
)
def test_the_submitter_learns_how_its_job_ended_whatever_the_log_says(dataset, tmp_path, capsys, ending, raised):
    def run_job(driver_id, needs):
        with suppress(type(ending)), Driver.as_submitted(needs.run, driver_id) as driver:
            driver.log.add("Error: a trial printed this")
            driver.log.add("More news")
            raise ending

    client = SimpleNamespace(url="http://head", submit=run_job, has_ended=lambda job: True)
    with pytest.raises(raised) as caught:
        launching.submit(Driver(new_run(dataset, tmp_path)), client, detach=False)
    shown = capsys.readouterr().err
    assert (caught.type, "More news" in shown, "lines" in shown) == (raised, True, False)
    if raised is AroError:
        assert str(caught.value).startswith("Two\nlines\nGo on with: aro resume")
        assert "Error: Two\nlines" in invoke("logs", tmp_path).stdout
