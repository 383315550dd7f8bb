"""Faults at seeded moments. benchmarks/faults runs them at full length, and prints what they measure."""

import json
import os
import random
import shlex
import signal
import subprocess
import time
from contextlib import suppress
from urllib.request import Request, urlopen

import psutil
import pytest

from aro_cluster.run.checkpoints import load_checkpoint
from aro_cluster.run.heartbeat import live_heartbeat
from aro_cluster.run.replay import Run
from clusters import kill, marked
from support import ARO, SMALL_MODEL, invoke, read_table, wait_for

_VICTIMS = ["command", "job's driver", "head", *["command"] * 7]


def test_the_driver_or_the_head_is_killed_at_random_moments(cheap, new_cluster, long):
    kills, rng, kept, cluster = 100 if long else 3, random.Random(0), {}, None
    slots = 2 if long else 1
    arguments = cheap.arguments(budget=5000, epochs=8, slots=slots)
    for number in range(kills):
        if not cluster:
            cluster = new_cluster()
            cluster.add_node(cpus=slots)
            cheap.environment = cluster.client
        victim, before = _VICTIMS[number % len(_VICTIMS)], len(cheap.epochs())
        command = ["resume", cheap.location] if number else ["search", *arguments]
        process = cheap.start(*command, "--address", cluster.address if victim == "command" else cluster.url)
        if victim != "command" or not number or rng.random() < 0.8:  # The rest fall in the start-up.
            cheap.wait(process, lambda before=before: len(cheap.epochs()) > before)
        time.sleep(rng.uniform(0, 2.5 if long else 0.5))
        assert process.poll() is None, process.stderr.read()
        if victim == "head":
            kill(cluster.head)
            assert "does not answer" in process.communicate(timeout=60)[1]
            cluster = cluster.close()
        elif victim == "job's driver":
            os.kill((run := cheap.run).driver.pid, signal.SIGKILL)
            wait_for(lambda run=run: not live_heartbeat(run.store, run.driver))
            assert "Go on with" in process.communicate(timeout=60)[1]
        else:
            process.kill()
            process.communicate()
        ended = cheap.run.ended
        assert kept.items() <= ended.items()
        kept = ended
    cheap.environment = {}
    process = cheap.start("resume", cheap.location)
    cheap.wait(process, lambda: len(cheap.run.ended) > len(kept) + 1)
    invoke("stop", cheap.location)
    process.communicate(timeout=60)
    run = cheap.assert_sound()
    assert kept.items() <= run.ended.items()
    assert set(run.started) - set(run.ended) == set(run.search.running)
    assert len(run.search.running) <= slots
    repeated = len(cheap.epochs()) - len({row[:2] for row in cheap.epochs()})
    print(f"{kills} kills: {len(run.ended)} trials kept; {repeated} of {len(cheap.epochs())} epochs were repeats")


def test_the_real_detector_outlives_its_node(cheap, new_cluster, scenes):
    options = ["--data", scenes, "--imgsz", 64, "--epochs", 16, "--batch", 4, "--budget", 1, *SMALL_MODEL]
    cluster = new_cluster()
    node, cheap.environment = cluster.add_node(), cluster.client

    store, job = cheap.store, cheap.start("submit", *options, "--out", cheap.location, "--address", cluster.url)
    cheap.wait(job, lambda: load_checkpoint(store, 0))
    kill(node)
    at_node_loss = load_checkpoint(store, 0).curve
    cluster.add_node()
    errors = job.communicate(timeout=300)[1]
    assert (job.returncode, "lost its worker" in errors) == (0, True), errors

    (trial,) = cheap.run.ended.values()
    assert (trial.status, trial.curve[: len(at_node_loss)]) == ("complete", at_node_loss)
    invoke("export", cheap.location, "-o", cheap.folder / "hyp")
    invoke("train", "--data", scenes, "--hyp", cheap.folder / "hyp", "--out", cheap.folder / "again")
    again = read_table(cheap.folder / "again", "epochs.parquet")
    assert [row["loss"] for row in again] == [point["loss"] for point in trial.curve]


@pytest.mark.parametrize("how", ["Ctrl-C", "SIGTERM", "aro stop"])
def test_an_interruption_ends_every_process_and_says_how_to_go_on(cheap, how):
    cheap.hold.touch()
    slots = 2 if how == "Ctrl-C" else 1
    process = cheap.start("search", *cheap.arguments(slots=slots))
    cheap.wait(process, lambda: len(cheap.epochs()) == 2 * slots)
    if how == "aro stop":
        assert "is being run by" in invoke("resume", cheap.location).stderr
    began = time.monotonic()
    if how == "aro stop":
        assert invoke("stop", cheap.location).stdout.startswith("Stopped.")
    else:
        process.send_signal(signal.SIGINT if how == "Ctrl-C" else signal.SIGTERM)
    assert cheap.run.resume_command() in process.communicate(timeout=60)[1]
    wait_for(lambda: not marked(cheap.mark), 20)
    print(f"{how}: every process gone after {time.monotonic() - began:.1f} s")
    assert (process.returncode, cheap.store.names("heartbeats")) == (130, [])


def test_a_ray_job_succeeds_if_it_was_asked_to_stop_and_fails_on_sigterm(cheap, new_cluster):
    """KubeRay submits its entrypoint like this, and tries again whenever the job has failed."""
    cluster = new_cluster()
    cluster.add_node()
    cheap.hold.touch()
    command = shlex.join([*ARO, "search", *cheap.arguments(), "--address", "auto"])
    headers = {"Authorization": f"Bearer {cluster.token['RAY_AUTH_TOKEN']}"}

    def ask(path, body=None):
        request = Request(f"{cluster.url}/api/jobs/{path}", body and json.dumps(body).encode(), headers)
        return json.load(urlopen(request))

    def outcome(name, end):
        ask("", {"entrypoint": f"cd {shlex.quote(str(cheap.folder))} && exec {command}", "submission_id": name})
        wait_for(lambda: (run := Run.find(cheap.store)) and live_heartbeat(run.store, run.driver) and run.started)
        end()
        wait_for(lambda: ask(name)["status"] != "RUNNING")
        return ask(name)["status"], ask(name)["driver_exit_code"]

    assert outcome("first", lambda: os.kill(cheap.run.driver.pid, signal.SIGTERM)) == ("FAILED", 130)
    assert outcome("second", lambda: invoke("stop", cheap.location)) == ("SUCCEEDED", 0)


def test_s3_goes_down_answers_503_and_loses_replies(cheap, faulty_s3, long):
    cheap.environment = {"AWS_ENDPOINT_URL": faulty_s3.url}
    process = cheap.start("search", *cheap.arguments({"seconds": 0.2}, slots=2, budget=12, hang_time="5s"))
    for fault, seconds in [("down", 7), ("503", 2)]:  # The first outlasts the hang time.
        before = len(cheap.epochs())
        cheap.wait(process, lambda before=before: len(cheap.epochs()) > before + 4)
        faulty_s3.fault = fault
        time.sleep(60 if long else seconds)
        faulty_s3.fault = "lost replies"
    errors = process.communicate(timeout=300)[1]
    assert (process.returncode, "S3 is unavailable" in errors, "silent" in errors) == (0, True, False)
    assert min(faulty_s3.faults_given, len(faulty_s3.lost)) > 5
    assert cheap.assert_sound().search.finished
    assert len(cheap.epochs()) == len({row[:2] for row in cheap.epochs()})


def test_a_lasting_outage_stops_the_search_and_it_resumes(cheap, faulty_s3, long):
    """The first driver gives up by itself, and the second is interrupted while it waits."""
    search = ["search", *cheap.arguments({"seconds": 0.2}, slots=2 if long else 1, budget=10 if long else 6)]
    for interrupted, command in [(False, search), (True, ["resume", cheap.location])]:
        patience, before = "" if long or interrupted else "2", len(cheap.epochs())
        cheap.environment = {"AWS_ENDPOINT_URL": faulty_s3.url, "ARO_S3_PATIENCE": patience}
        process = cheap.start(*command)
        cheap.wait(process, lambda before=before: len(cheap.epochs()) > before + 3)
        faulty_s3.fault, given = "down", faulty_s3.faults_given
        if interrupted:
            cheap.wait(process, lambda given=given: faulty_s3.faults_given > given + 4)
            process.send_signal(signal.SIGINT)
        began = time.monotonic()
        errors = process.communicate(timeout=60 if interrupted or not long else 400)[1]
        print(f"Outage {'with' if interrupted else 'without'} Ctrl-C: ended in {time.monotonic() - began:.0f} s")
        assert (process.returncode, "Traceback" in errors) == (130 if interrupted else 1, False)
        assert cheap.run.resume_command() in errors
        wait_for(lambda: not marked(cheap.mark), 20)
        faulty_s3.fault = None
    cheap.aro("resume", cheap.location)
    assert cheap.assert_sound().search.finished


def test_a_full_disk_is_named_and_the_search_resumes(cheap, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "none", disk], capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    try:
        cheap.location = str(disk / "run")
        process = cheap.start("search", *cheap.arguments({"seconds": 0.1}, slots=1, budget=6))
        cheap.wait(process, lambda: len(cheap.epochs()) > 5)
        while process.poll() is None:
            with suppress(OSError), (disk / "filler").open("ab", 0) as filler:
                filler.write(bytes(2 << 20))
            with suppress(psutil.TimeoutExpired):
                process.wait(0.01)
        assert (process.returncode, "No space left on device" in process.communicate()[1]) == (1, True)
        (disk / "filler").unlink()
        kept = Run.open(cheap.location).ended
        cheap.aro("resume", cheap.location)
        assert kept.items() < cheap.assert_sound().ended.items()
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)
