import json
import os
import subprocess
import sys

import pytest
import ray

from aro_cluster.tune.cluster.startup import ray_started
from aro_datasets.errors import AroError
from support import read_table

# Every Python process that Ray starts loads this. It logs what would leave the machine, and stops it.
GUARD = """
import os, sys

def guard(event, args):
    host = args[0] if event == "socket.getaddrinfo" else None
    if event in ("socket.connect", "socket.sendto") and isinstance(args[1], tuple):
        host = args[1][0]
    if host and host not in ("127.0.0.1", "::1", "localhost"):
        with open(os.environ["GUARD_LOG"], "a") as log:
            log.write(f"outside {host}\\n")
        raise OSError("stopped by the test")

sys.addaudithook(guard)
with open(os.environ["GUARD_LOG"], "a") as log:
    log.write("guarding\\n")
"""
PROGRAM = """
import json, os, time, grpc, psutil, ray
from ray._raylet import AuthenticationTokenLoader
from ray.core.generated import gcs_service_pb2, gcs_service_pb2_grpc
from aro_cluster.tune.cluster.startup import ray_started

def without_token(address):
    with grpc.insecure_channel(address) as channel:
        try:
            gcs_service_pb2_grpc.JobInfoGcsServiceStub(channel).GetAllJobInfo(gcs_service_pb2.GetAllJobInfoRequest())
        except grpc.RpcError as error:
            return error.code().name

with ray_started(None):
    home = ray.get(ray.remote(lambda: os.environ["HOME"]).remote())
    time.sleep(3)
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    ours = {process.pid for process in processes}
    bound = {each.laddr.ip for each in psutil.net_connections() if each.pid in ours}
    stranger = without_token(ray.get_runtime_context().gcs_address)
kept = AuthenticationTokenLoader.instance().has_token(ignore_auth_mode=True)
print(json.dumps({"bound": sorted(bound), "home": home, "stranger": stranger, "kept": kept}))
"""


def test_embedded_ray_stays_on_loopback_and_closed_to_other_users(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(GUARD)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    environment |= {"PYTHONPATH": str(tmp_path), "GUARD_LOG": str(tmp_path / "log"), "HOME": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM], env=environment, capture_output=True, check=True, timeout=120
    )
    seen, log = json.loads(done.stdout), (tmp_path / "log").read_text().splitlines()
    assert set(log) == {"guarding"}
    assert len(log) > 3
    assert {address.removeprefix("::ffff:") for address in seen["bound"]} - {"::1"} == {"127.0.0.1"}
    assert seen["home"] == str(tmp_path)
    assert (seen["stranger"], seen["kept"]) == ("UNAUTHENTICATED", False)
    assert b"token" not in done.stderr
    assert not (tmp_path / ".ray/auth_token").exists()


SEARCH = """
import io, os, sys, threading
os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
from aro_cluster import api

def search():
    api.search(trainer="training:train", out="run", epochs=1, budget=1, space={"x": {"low": 0.0, "high": 1.0}})

sys.stderr = io.StringIO()  # As in a notebook.
thread = threading.Thread(target=search)
thread.start()
thread.join()
print(sys.stderr.getvalue())
"""
TRAINING = """
import os, multiprocessing.connection, cv2, pyarrow, threadpoolctl

def train(values, trial):
    multiprocessing.connection.Listener().close()  # As a data loader does.
    pools = [pool["num_threads"] for pool in threadpoolctl.threadpool_info()]
    with open(os.path.join(os.environ["ARO_CACHE_DIR"], "seen"), "w") as file:
        print({trial.threads, cv2.getNumThreads(), pyarrow.cpu_count(), *pools}, os.nice(0), file=file)
    return values["x"]
"""


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_a_search_from_a_thread_on_one_core_with_awkward_folders(tmp_path):
    work, temporary = tmp_path / "mes données", tmp_path / f"临时 {'long ' * 20}é"
    for folder in (work, temporary):
        folder.mkdir()
    (work / "training.py").write_text(TRAINING)
    (home := tmp_path / "Zoë").touch()  # Not even root can write under a file.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "XDG_"))}
    environment |= {"HOME": str(home), "TMPDIR": str(temporary), "ARO_CACHE_DIR": "cache"}
    (work / "cache").mkdir()
    done = subprocess.run(
        [sys.executable, "-c", SEARCH], cwd=work, env=environment, capture_output=True, text=True, timeout=150
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert "Traceback" not in done.stdout, done.stdout
    assert [row["status"] for row in read_table(work / "run")] == ["complete"]
    assert (work / "cache/seen").read_text() == f"{{1}} {os.nice(0)}\n"
    assert list(temporary.glob("ray/session_2*"))


@pytest.mark.parametrize(("visible", "gpus"), [("-1", 0), ("1", None)])
def test_hidden_gpus_are_not_offered_to_trials(visible, gpus, monkeypatch):
    asked = {}
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(ray, "init", lambda **options: asked.update(options))
    with ray_started(None):
        assert asked["num_gpus"] == gpus


def test_an_untested_ray_is_refused(monkeypatch):
    monkeypatch.setattr(ray, "__version__", "2.60.0")
    with pytest.raises(AroError, match=r"Ray 2\.60\.0 is installed.*pip install"), ray_started(None):
        pass
