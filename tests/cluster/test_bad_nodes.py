"""Nodes that cannot train, and nodes that do not come."""

import pytest
import torch

from clusters import kill
from support import SMALL_MODEL, invoke


def log_of(cheap):
    return invoke("logs", cheap.location).stdout if cheap.store.names("logs") else ""


def test_bad_nodes_are_set_aside_until_no_good_one_is_left(cheap, new_cluster, faulty_s3):
    cluster = new_cluster()
    good, cheap.environment = cluster.add_node(), cluster.client
    cluster.add_node(cpus=2, CHEAP_FAULT="import")
    cheap.hold.touch()
    job = cheap.start("submit", *cheap.arguments(slots=4, budget=8, hang_time="1h"), "--address", cluster.url)
    cheap.wait(job, lambda: cheap.epochs() and "set aside" in log_of(cheap))

    faulty_s3.fault = "down"
    late = cluster.add_node(AWS_ENDPOINT_URL=faulty_s3.url)
    cluster.add_node(CHEAP_FAULT="full disk")
    cheap.wait(job, lambda: "cannot read and write the run" in log_of(cheap))
    faulty_s3.fault = None
    cheap.wait(job, lambda: late in {node for *_, node in cheap.epochs()} and "No space left" in log_of(cheap))
    assert {node for *_, node in cheap.epochs()} == {good, late}

    kill(good)
    kill(late)
    message = job.communicate(timeout=120)[1].rpartition("Error: The cluster cannot run this search:")[2]
    assert (job.returncode, cheap.run.ended) == (1, {})
    assert ("no libcheap" in message, "No space left" in message, "the run" in message) == (True, True, False)


@pytest.mark.skipif(torch.cuda.is_available(), reason="torch can use this machine's GPU")
def test_gpus_that_torch_cannot_use_stop_the_search_though_a_cpu_node_is_there(cheap, new_cluster, scenes):
    cluster = new_cluster()
    cluster.add_node(gpu="T4")
    cluster.add_node()
    cheap.environment = cluster.client
    options = ["--data", scenes, *SMALL_MODEL, "--out", cheap.location, "--address", cluster.url, "--detach"]
    message = cheap.aro("submit", *options, succeeds=False).stderr.rpartition("Error: ")[2]
    assert (message.count("cannot use the GPU"), cheap.run.started) == (1, {})


@pytest.mark.parametrize(
    ("limits", "started", "reason"),
    [
        ({}, 3, "The last 3 nodes were all bad"),
        ({"max_workers": 1, "idle_timeout_minutes": 60}, 1, "may start no other CPU node"),
    ],
)
def test_the_autoscaler_does_not_start_bad_nodes_without_end(cheap, new_cluster, limits, started, reason):
    cluster = new_cluster(worker_type={"CPU": 1}, limits=limits, CHEAP_FAULT="import")
    cheap.environment = cluster.client
    errors = cheap.aro("submit", *cheap.arguments(), "--address", cluster.url, "--detach", succeeds=False).stderr
    assert (errors.count("is set aside"), reason in errors) == (started, True)


def test_a_failed_launch_shows_the_clouds_reason_once_and_the_wait_ends(cheap, new_cluster):
    cluster = new_cluster(worker_type={"CPU": 1}, provider="no_quota.Provider", ARO_NODE_PATIENCE="12")
    cheap.environment = cluster.client
    errors = cheap.aro("submit", *cheap.arguments(), "--address", cluster.url, "--detach", succeeds=False).stderr
    log, _, message = errors.rpartition("Error: ")
    reason = "(VcpuLimitExceeded): Your vCPU limit is 0"
    assert (log.count(reason), message.count(reason), "No usable CPU node came" in message) == (1, 1, True)
    assert (cluster.home / "session_latest/logs/monitor.log").read_text().count(reason) > 2
