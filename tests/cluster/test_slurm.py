"""cluster_configs/slurm.sbatch, on a real Slurm of two nodes in a network namespace that has only loopback."""

import ctypes
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import boto3
import psutil
import pytest

from aro_cluster.driver.lease import refuse_second_driver
from clusters import kill, marked, new_mark
from support import free_port, listening, wait_for

SCRIPT = Path(__file__).parents[2] / "cluster_configs/slurm.sbatch"
CLONE_NEWNET = 0x40000000
SETTINGS = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/controller.pid
SlurmctldLogFile={folder}/controller.log
SlurmdSpoolDir={folder}/%n
SlurmdPidFile={folder}/%n.pid
SlurmdLogFile={folder}/%n.log
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=batch_sched_delay=0,sched_interval=1
MailProg=/bin/true
MpiDefault=none
KillWait=10
TaskPlugin=task/none
GresTypes=gpu
NodeName=DEFAULT CPUs=4 RealMemory=16000 Gres=gpu:2
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.2 Port=7001
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.3 Port=7002
PartitionName=all Nodes=ALL Default=YES
"""


@pytest.fixture(scope="module")
def namespace(s3_server):
    """Slurm listens on every interface. So this thread, and what it starts, get a network of their own."""
    if missing := [name for name in ("slurmctld", "slurmd", "sbatch", "munged", "ip") if not shutil.which(name)]:
        pytest.skip(f"Slurm is not installed: there is no {missing[0]}")
    libc = ctypes.CDLL(None)
    with Path("/proc/thread-self/ns/net").open() as original:
        if os.getuid() or libc.unshare(CLONE_NEWNET):
            pytest.skip("Slurm's nodes need root, and a network namespace")
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            for node in (2, 3):
                subprocess.run(["ip", "address", "add", f"127.0.0.{node}/32", "dev", "lo"], check=True)
            yield
        finally:
            ours = Path("/proc/thread-self/ns/net").readlink()
            assert libc.setns(original.fileno(), CLONE_NEWNET) == 0
            for process in psutil.process_iter():  # Slurm's step daemons drop the mark, and outlive slurmd.
                with suppress(OSError, psutil.Error):
                    if Path(f"/proc/{process.pid}/ns/net").readlink() == ours:
                        process.kill()


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout.strip()


@pytest.fixture(scope="module")
def slurm(namespace):
    mark, marking = new_mark()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm")))
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        stack.callback(kill, mark)

        def start(*command):
            subprocess.Popen(
                command, env=os.environ | marking, stdout=subprocess.DEVNULL, stderr=subprocess.STDOUT
            )

        (folder / "slurm.conf").write_text(SETTINGS.format(folder=folder, host=socket.gethostname().split(".")[0]))
        (folder / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
        (folder / "key").write_bytes(os.urandom(64))
        (folder / "key").chmod(0o600)
        folder.chmod(0o755)
        port = free_port()
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
        patch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        patch.delenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", raising=False)  # It forbids a second node.
        start(sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port))
        files = {"socket": "munge", "key-file": "key", "pid-file": "munge.pid", "seed-file": "seed"}
        start("munged", "--foreground", *(f"--{option}={folder / name}" for option, name in files.items()))
        wait_for((folder / "munge").exists, 20)
        start("slurmctld", "-D")
        for node in ("n1", "n2"):
            (folder / node).mkdir()
            start("slurmd", "-D", "-N", node)
        wait_for(lambda: run("sinfo", "--noheader", "--format=%D %t") == "2 idle" and listening(port), 60)
        boto3.Session().client("s3").create_bucket(Bucket="tests")
        yield


class Job:
    """A search of its own, whose trials wait in their third epoch until they are released."""

    def __init__(self, like, name, *options):
        (folder := like.folder / name).mkdir()
        self.search = search = type(like)(folder, f"{like.location} {name}")
        search.hold.touch()
        arguments = ["--parsable", "--gres=none", "--cpus-per-task=1", "--mem=4G", *options]
        arguments += [SCRIPT, *search.arguments(budget=2)]
        self.id = run("sbatch", *arguments, cwd=folder, env=search._environment())

    def state(self):
        return run("squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={self.id}")

    def wait(self, condition):
        deadline = time.monotonic() + 150
        while not condition():
            assert self.state() in ("PENDING", "RUNNING", "COMPLETING") or condition(), self.output()
            assert time.monotonic() < deadline, self.output()
            time.sleep(0.2)

    def output(self):
        return (self.search.folder / f"slurm-{self.id}.out").read_text()

    def nodes(self):
        """The options of each of its raylets."""
        commands = [each.info["cmdline"] for each in marked(self.search.mark) if each.info["name"] == "raylet"]
        return [dict(each.lstrip("-").partition("=")[::2] for each in command) for command in commands]

    def ends_as(self, state):
        self.wait(lambda: self.state() == state)
        self.search.hold.unlink(missing_ok=True)  # A worker that is sent SIGTERM finishes its epoch first.
        wait_for(lambda: not marked(self.search.mark), 20)
        assert "Traceback" not in self.output()


@pytest.fixture
def submit(slurm, cheap):
    with ExitStack() as stack:

        def submit(name, *options):
            job = Job(cheap, name, "--time=10", *options)
            stack.callback(kill, job.search.mark)
            return job

        yield submit


def packets_without_a_route():
    names, counts = (line.split() for line in Path("/proc/thread-self/net/snmp").read_text().splitlines()[:2])
    return int(counts[names.index("OutNoRoutes")])


def test_jobs_share_nodes_end_cleanly_and_resume(submit, cheap):
    (long_folder := cheap.folder / ("long" * 20)).mkdir()
    cancelled = submit("cancelled")
    timed_out = submit("timed out", "--nodes=2", f"--export=ALL,TMPDIR={long_folder}")
    requeued = submit("requeued", "--nodes=2", "--mem=3G")

    cancelled.wait(lambda: len(cancelled.search.epochs()) == 2)
    for job in (timed_out, requeued):
        job.wait(lambda job=job: len(job.search.epochs()) == 4)  # A trial on each node.
    nodes = requeued.nodes()
    for node in nodes:
        listed = node["static_resource_list"].split(",")
        offered = dict(zip(listed[::2], map(float, listed[1::2]), strict=True))
        assert (offered["CPU"], offered.get("GPU", 0), offered["memory"]) == (1, 0, 3 * 2**30)
    folders = {Path(node["temp_dir"]) for node in nodes + timed_out.nodes()}
    assert len(folders) == 4
    join = f"import ray; ray.init({nodes[0]['gcs-address']!r})"
    stranger = os.environ | {"RAY_AUTH_MODE": "disabled", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    refused = subprocess.run(
        [sys.executable, "-c", join], env=stranger, capture_output=True, text=True, timeout=60
    )
    assert "AuthenticationError" in refused.stderr

    run("scancel", cancelled.id)
    run("scancel", "--batch", "--signal=TERM", timed_out.id)  # As Slurm does a minute before the time limit.
    run("scontrol", "requeue", requeued.id)
    requeued.wait(lambda: requeued.state() == "PENDING")
    requeued.search.hold.unlink()
    run("scontrol", "update", f"JobId={requeued.id}", "StartTime=now")  # Or it waits two minutes.

    for job, state in ((cancelled, "CANCELLED"), (timed_out, "FAILED")):
        job.ends_as(state)
        assert not job.search.run.ended
    # scancel signals Ray too. If the raylet goes first, Ray ends the driver before it can leave in order.
    refuse_second_driver(cancelled.search.run)
    assert "Interrupted. Go on with" in timed_out.output()
    requeued.ends_as("COMPLETED")
    assert not any(job.search.store.names("heartbeats") for job in (timed_out, requeued))
    assert requeued.search.assert_sound().over
    assert "submit the job again" in timed_out.output()
    assert "Resuming" in requeued.output()
    assert [epoch for trial, epoch, *_ in requeued.search.epochs() if trial == 0].count(1) == 1
    assert not any(folder.exists() for folder in folders)
    assert packets_without_a_route() == 0  # So nothing tried a metadata address.
