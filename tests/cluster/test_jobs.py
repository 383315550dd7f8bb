"""What a client is told when a cluster's Jobs API will not have it."""

import os
import socket
import subprocess
import sys

import pytest

from aro_cluster.tune.cluster import jobs_client as jobs
from aro_datasets.errors import AroError
from support import free_port

CONNECT = """
import sys
from aro_cluster.tune.cluster.jobs_client import AroError, JobsClient

for url in sys.argv[1:]:
    try:
        JobsClient(url)
        print("let in")
    except AroError as error:
        print(error)
"""


def test_each_mismatch_of_tokens_gets_its_own_remedy(new_cluster, tmp_path):
    guarded, unguarded = new_cluster(), new_cluster(RAY_AUTH_MODE="disabled")
    urls = [guarded.url, unguarded.url, f"http://127.0.0.1:{free_port()}"]
    plain = {name: value for name, value in os.environ.items() if not name.startswith("RAY_AUTH")}
    token, turn_off = "is missing or wrong. Set RAY_AUTH_MODE=token", "Set RAY_AUTH_MODE=disabled"
    for client, expected in [
        ({}, [token, turn_off]),
        ({"RAY_AUTH_TOKEN": "another"}, [token, turn_off]),
        (guarded.token, ["let in", turn_off]),
        ({"RAY_AUTH_MODE": "disabled"}, [token, "let in"]),
    ]:
        environment = plain | {"HOME": str(tmp_path)} | client  # Ray reads it once, so each needs a process.
        said = subprocess.check_output([sys.executable, "-c", CONNECT, *urls], env=environment, text=True)
        for line, part in zip(said.splitlines(), [*expected, "does not answer"], strict=True):
            assert part in line, client


def test_a_silent_cluster_is_given_up(monkeypatch):
    monkeypatch.setattr(jobs, "_TIMEOUT_SECONDS", (1, 0.1))
    monkeypatch.setattr("ray.dashboard.modules.dashboard_sdk.get_auth_headers_if_auth_enabled", lambda _: {})
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(AroError, match="timed out"):
        jobs.JobsClient(f"http://127.0.0.1:{silent.getsockname()[1]}")
