"""Real Ray clusters on loopback, with a head that trains nothing. They are ended by process id."""

import json
import os
import subprocess
import sys
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

from support import free_port, listening, wait_for

_RAY = Path(sys.executable).with_name("ray")
_FAKE_HEAD = "fffffffffffffffffffffffffffffffffffffffffffffffffff00000"
_FAKE_PROVIDER = "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"
_PROVIDERS = Path(__file__).with_name("providers")
_MARK = "ARO_TEST_NODE"
# `ray start --address` refuses to run on loopback. This is how ray.cluster_utils adds a node.
_WORKER = """
import sys
from ray._private.node import Node
from ray._private.parameter import RayParams

address, cpus, gpu = sys.argv[1:]
gpus = {"num_gpus": int(bool(gpu)), "resources": {f"accelerator_type:{gpu}": 1} if gpu else {}}
ports = {"min_worker_port": 0, "max_worker_port": 0, "dashboard_port": None, "dashboard_agent_listen_port": 0}
settings = RayParams(gcs_address=address, num_cpus=int(cpus), object_store_memory=80_000_000, **gpus, **ports)
settings.include_log_monitor = False
Node(settings, head=False, shutdown_at_exit=False, spawn_reaper=False)
"""


def marked(mark):
    """The processes that inherited this mark, which orphans keep too. `info` can be read even after one ends."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(_MARK) == mark:
                process.info = {"name": process.name(), "cmdline": process.cmdline()}
                found.append(process)
    return found


def new_mark():
    """A mark, and the environment that gives it to a process and to all that it starts."""
    mark = uuid.uuid4().hex
    return mark, {_MARK: mark, "SPT_NOENV": "1"}  # Or a process that sets its title overwrites the mark.


def kill(mark):
    while processes := marked(mark):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()


class Cluster:
    """A head, and the nodes added to it.

    `worker_type` gives it Ray's own autoscaler, whose fake provider starts nodes on this machine.
    """

    def __init__(self, worker_type=None, provider=_FAKE_PROVIDER, limits=(), **environment):
        self._folder = tempfile.TemporaryDirectory(prefix="ray")  # Socket paths must be short.
        self.home = Path(self._folder.name)
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")  # Or Ray asks cloud metadata addresses.
        self.token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": uuid.uuid4().hex}
        self.client = self.token | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        self._environment = self.client | {
            "HOME": str(self.home),
            "PATH": f"{_RAY.parent}{os.pathsep}{os.environ['PATH']}",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "disabled://",
            "RAY_health_check_period_ms": "500",
            "RAY_health_check_failure_threshold": "4",
            "RAY_health_check_initial_delay_ms": "2000",
            "PYTHONDONTWRITEBYTECODE": "",  # Or each worker compiles the shipped source again.
            # No test needs spare workers or metrics, which take the cores from the trials.
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            "RAY_enable_metrics_collection": "0",
            "RAY_enable_gpu_metrics_collection": "0",
            "RAY_event_stats": "0",
            "REPORTER_UPDATE_INTERVAL_MS": "3600000",
        }
        gcs, jobs = free_port(), free_port()
        self.address, self.url, self.nodes = f"127.0.0.1:{gcs}", f"http://127.0.0.1:{jobs}", []
        options = ["--head", f"--port={gcs}", f"--dashboard-port={jobs}", f"--temp-dir={self.home}"]
        options += ["--num-cpus=0", "--num-gpus=0", "--object-store-memory=80000000", "--disable-usage-stats"]
        options += ["--min-worker-port=0", "--max-worker-port=0", f"--dashboard-agent-listen-port={free_port()}"]
        options.append(f"--ray-client-server-port={free_port()}")
        if worker_type:
            options.append(f"--autoscaling-config={self._autoscale(worker_type, provider, limits)}")
        try:
            self.head = self._start([_RAY, "start", *options], environment)
            wait_for(lambda: listening(jobs))
        except BaseException:
            self.close()
            raise

    def add_node(self, cpus=1, gpu="", **environment):
        """`gpu` is the type of its one GPU, which only Ray's scheduler believes in."""
        return self._start([sys.executable, "-c", _WORKER, self.address, str(cpus), gpu], environment)

    def close(self):
        for node in self.nodes:
            kill(node)
        self._folder.cleanup()

    def _start(self, command, environment):
        mark, marking = new_mark()
        self.nodes.append(mark)
        own = {"ARO_CACHE_DIR": str(self.home / mark)} | marking | environment
        with (self.home / "start.log").open("w+") as log:
            done = subprocess.run(command, env=os.environ | self._environment | own, stdout=log, stderr=log)
        assert done.returncode == 0, (self.home / "start.log").read_text()
        return mark

    def _autoscale(self, worker_type, provider, limits):
        self._environment |= {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(_PROVIDERS), os.environ.get("PYTHONPATH")])),
            "RAY_FAKE_CLUSTER": "1",
            "AUTOSCALER_UPDATE_INTERVAL_S": "1",
            "RAY_enable_autoscaler_v2": "1",
            "RAY_CLOUD_INSTANCE_ID": _FAKE_HEAD,
            "RAY_OVERRIDE_NODE_ID_FOR_TESTING": _FAKE_HEAD,
        }
        resources = worker_type | {"object_store_memory": 80_000_000}
        config = {
            "cluster_name": "test",
            "max_workers": 4,
            "idle_timeout_minutes": 0.1,
            "provider": {
                "type": "external",  # By its own name it needs a file that the wheel lacks.
                "module": provider,
                "gcs_address": self.address,
                "use_node_id_as_ip": True,
                "disable_node_updaters": True,
                "disable_launch_config_check": True,
                "launch_multiple": True,
                "head_node_id": _FAKE_HEAD,
            },
            "head_node_type": "ray.head.default",
            "available_node_types": {
                "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
                "worker": {"resources": resources, "node_config": {}, "min_workers": 0, "max_workers": 4},
            },
            "auth": {},
            "docker": {},
            "file_mounts": {},
            "cluster_synced_files": [],
        }
        config |= {f"{name}_commands": [] for name in ("initialization", "setup", "head_setup", "worker_setup")}
        config |= {f"{name}_start_ray_commands": [] for name in ("head", "worker")}
        (self.home / "autoscaler.json").write_text(json.dumps(config | dict(limits)))
        return self.home / "autoscaler.json"
