import json
import os
import subprocess
import sys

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
import json, os, time, psutil, ray
from aro_cluster.tune.startup import ray_started

with ray_started(None):
    home = ray.get(ray.remote(lambda: os.environ["HOME"]).remote())
    time.sleep(3)
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    bound = {each.laddr.ip for process in processes for each in process.net_connections()}
    print(json.dumps({"bound": sorted(bound), "home": home}))
"""


def test_embedded_ray_stays_on_loopback(tmp_path):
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
