"""Jobs on real clusters, which all ask for a token."""

import json
import os
import signal
import urllib.request

from aro_datasets.storage.store import open_store
from clusters import kill, marked
from support import free_port, invoke, wait_for, write_files


def everything_in(store, folder=""):
    for name in store.names(folder):
        key = f"{folder}/{name}".lstrip("/")
        yield from [store.read(key)] if "." in name else everything_in(store, key)


def status(cheap):
    return json.loads(invoke("status", cheap.location, "--json").stdout)


def test_a_search_is_submitted_left_stopped_and_resumed_from_elsewhere(cheap, new_cluster, scenes, tmp_path):
    cluster = new_cluster()
    cluster.add_node(cpus=2)
    cheap.environment = cluster.client | {"RAY_ADDRESS": f"http://127.0.0.1:{free_port()}"}
    arguments = [*cheap.arguments({"reads_data": True, "leaks_in": 3}, budget=5), "--data", scenes, "--slots", 2]
    cheap.hold.touch()
    assert "(running)" in cheap.aro("submit", *arguments, "--address", cluster.url, "--detach").stdout
    wait_for(lambda: len(cheap.epochs()) == 4)
    assert "is being run by" in cheap.aro("submit", *arguments, "--address", cluster.url, succeeds=False).stderr

    (tmp_path / "cheap_training.py").unlink()
    following = cheap.start("logs", "--follow", cheap.location)
    assert "Searching" in following.stdout.readline()
    assert f"--address {cluster.url}" in invoke("stop", cheap.location).stdout
    assert "Stopped. Go on with" in following.communicate(timeout=60)[0]
    assert status(cheap)["state"] == "interrupted"
    wait_for(
        lambda: not any("ray::Implicit" in " ".join(each.info["cmdline"]) for each in marked(cluster.nodes[1]))
    )

    resuming = cheap.start("resume", cheap.location, "--address", cluster.url)
    cheap.wait(resuming, lambda: status(cheap)["running"])
    resuming.send_signal(signal.SIGINT)
    assert "The search goes on" in resuming.communicate(timeout=60)[1]
    cheap.hold.unlink()
    log = invoke("logs", "--follow", cheap.location).stdout
    assert (status(cheap)["state"], log.count("Trial 0 (defaults): fitness")) == ("finished", 1)
    assert [epoch for trial, epoch, *_ in cheap.epochs() if trial == 0].count(1) == 1

    assert "rejected the key ***" in log
    headers = {"Authorization": f"Bearer {cluster.token['RAY_AUTH_TOKEN']}"}

    def from_ray(path):
        return urllib.request.urlopen(
            urllib.request.Request(f"{cluster.url}/api/jobs/{path}", headers=headers)
        ).read()

    jobs = [job["submission_id"] for job in json.loads(from_ray("")) if job["submission_id"]]
    texts = [from_ray(""), *(from_ray(f"{job}/logs") for job in jobs), *everything_in(cheap.store)]
    texts.append(invoke("export", cheap.location, "--format", "json").stdout_bytes)
    assert len(jobs) == 2
    for secret in (os.environ["AWS_SECRET_ACCESS_KEY"], cluster.token["RAY_AUTH_TOKEN"]):
        assert not any(secret.encode() in text for text in texts)


def test_all_that_is_wrong_with_a_cluster_is_said_at_once(cheap, new_cluster, tmp_path):
    def refusal(*more, **environment):
        cheap.environment = cluster.client | environment
        return cheap.aro("submit", *cheap.arguments(), "--address", cluster.url, *more, succeeds=False).stderr

    cluster = new_cluster()
    assert "does not answer" in refusal("--address", f"http://127.0.0.1:{free_port()}")
    assert "RAY_AUTH_TOKEN" in refusal(RAY_AUTH_TOKEN="another")
    assert not cheap.store.names()
    assert "No node offers a CPU" in refusal("--detach")

    old = {"msgspec-0.1.dist-info/METADATA": "Name: msgspec\nVersion: 0.1"}
    cluster.add_node(PYTHONPATH=write_files(tmp_path / "old", old))
    cluster.add_node(AWS_ENDPOINT_URL=f"http://127.0.0.1:{free_port()}")
    message = refusal().rpartition("Error: ")[2]
    for problem in ("msgspec is 0.1", "cannot read and write the run", "cannot read the data"):
        assert problem in message
    assert "one node's own disk" in refusal("--out", tmp_path / "local")
    assert not cheap.epochs()
    assert not cheap.run.started


def test_a_head_that_cannot_import_aro_still_names_the_package(cheap, new_cluster, tmp_path):
    old = {
        "msgspec.py": "raise ImportError('too old')",
        "msgspec-0.1.dist-info/METADATA": "Name: msgspec\nVersion: 0.1",
    }
    cluster = new_cluster(PYTHONPATH=write_files(tmp_path / "old", old))
    cheap.environment = cluster.client
    assert (
        "msgspec is 0.1"
        in cheap.aro("submit", *cheap.arguments(), "--address", cluster.url, succeeds=False).stderr
    )
    assert status(cheap)["state"] == "interrupted"


def test_trials_follow_the_nodes_and_a_damaged_shard_is_restored_or_else_named(cheap, new_cluster, scenes):
    cluster = new_cluster()
    first, cheap.environment = cluster.add_node(), cluster.client
    cheap.hold.touch()
    arguments = cheap.arguments({"reads_data": True}, slots=2, budget=2, hang_time="1h")
    job = cheap.start("submit", *arguments, "--data", scenes, "--address", cluster.url)
    cheap.wait(job, lambda: len(cheap.epochs()) == 2)
    assert len(cheap.run.started) == 1

    # A second node gets a trial, and its data from the first node's cache.
    shards, key = open_store(cheap.run.shards_location), cheap.run.shards.manifest.shards["val"][0]
    sound = shards.read(key)
    shards.write(key, sound[:-1])
    second = cluster.add_node(cpus=2)
    cheap.wait(job, lambda: [each["epochs"] for each in status(cheap)["running"]] == [2, 2])
    assert {node for *_, node in cheap.epochs()} == {first, second}
    assert shards.read(key) == sound

    # The search waits without nodes. The next one has no cache to restore the shard from.
    shards.write(key, sound[:-1])
    kill(first)
    kill(second)
    cheap.wait(job, lambda: (now := status(cheap))["slots"] == 0 and not now["running"])
    last = cluster.add_node()
    assert f"{key} is damaged" in job.communicate(timeout=180)[1].rpartition("Error: ")[2]
    assert (job.returncode, cheap.run.ended) == (1, {})

    shards.write(key, sound)
    cheap.hold.unlink()
    assert "(finished)" in cheap.aro("resume", cheap.location, "--address", cluster.url).stdout
    assert cheap.assert_sound().search.finished
    for trial in range(2):
        assert min(epoch for number, epoch, _, node in cheap.epochs() if (number, node) == (trial, last)) > 1


def test_the_autoscaler_is_asked_for_nodes_from_none_and_lets_them_go(cheap, new_cluster):
    cluster = new_cluster(worker_type={"CPU": 1, "GPU": 1})
    cheap.environment = cluster.client
    cheap.hold.touch()
    job = cheap.start("submit", *cheap.arguments(slots=2, budget=3, hang_time="1h"), "--address", cluster.url)

    def raylets():
        return sum(each.info["name"] == "raylet" for each in marked(cluster.head))

    cheap.wait(job, lambda: len(cheap.epochs()) == 4)
    assert (raylets(), len(cheap.run.started)) == (3, 2)
    cheap.hold.unlink()
    assert "Waiting for the autoscaler to start a GPU node" in job.communicate(timeout=180)[1]
    assert {trial.hardware[0].device for trial in cheap.assert_sound().complete} == {"gpu"}
    wait_for(lambda: raylets() == 1)
