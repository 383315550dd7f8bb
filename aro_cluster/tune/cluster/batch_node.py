"""Runs one Ray node of a batch job until SIGINT or SIGTERM, and prints the cluster's port once the node is up.

cluster_configs/slurm.sbatch starts it on each machine.
"""

import os
import signal
import socket
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout, suppress
from io import StringIO
from unittest import mock

import click
import psutil
from ray.scripts.scripts import start

from aro_datasets.host.machine import cores, total_memory, visible_gpus

_CONNECT_SECONDS = 60
_OBJECT_STORE_BYTES = 200 << 20  # Trials exchange only small reports.
# Ray's defaults for these are fixed, and another job on the machine may have them.
_PORTS = ("min-worker-port", "max-worker-port", "dashboard-agent-listen-port")


@click.command()
@click.argument("head")
@click.argument("port", type=int, required=False)
def main(head: str, port: int | None) -> None:
    """Joins the cluster at that IP address and port. Without a port, this machine is HEAD and starts one."""
    _on_signals(signal.default_int_handler)
    if port:
        with socket.create_connection((head, port), timeout=_CONNECT_SECONDS) as connection:
            ip, role = connection.getsockname()[0], [f"--address={head}:{port}"]
    else:
        port, client_port = _free_ports(2)
        ip, role = head, ["--head", "--no-monitor", f"--port={port}", f"--ray-client-server-port={client_port}"]
    # A socket's path holds 107 bytes, so a job's own TMPDIR is often too long.
    with suppress(KeyboardInterrupt), tempfile.TemporaryDirectory(prefix="aro-", dir="/tmp") as folder:
        try:
            _start(ip, [*role, f"--temp-dir={folder}"])
            print(port, flush=True)
            while True:
                signal.pause()
        finally:
            _on_signals(signal.SIG_IGN)  # Both Slurm and the script send one.
            _kill_descendants()


def _on_signals(handler: Callable[..., object] | signal.Handlers) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handler)


def _start(ip: str, options: list[str]) -> None:
    gpus = visible_gpus() or []
    options += [f"--num-cpus={cores()}", f"--num-gpus={len(gpus)}", f"--memory={total_memory()}"]
    options += [f"--node-ip-address={ip}", f"--object-store-memory={_OBJECT_STORE_BYTES}", "--disable-usage-stats"]
    options += [f"--{name}=0" for name in _PORTS]
    os.environ.update(RAY_worker_niceness="0")
    # Ray has read this already, so it reaches only the node's agents. It does for them what the second patch does.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    with (
        # The dashboard's process asks cloud metadata addresses where it is, whatever the settings.
        mock.patch("ray._private.services.start_api_server", return_value=("", None)),
        # Though told its address, Ray would look for a route to the internet to find it.
        mock.patch("ray._private.services.get_node_ip_address", return_value=ip),
        redirect_stdout(StringIO()),
    ):
        start.main(options, standalone_mode=False)


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("", 0))).getsockname()[1] for _ in range(count)]


def _kill_descendants() -> None:
    processes = psutil.Process().children(recursive=True)
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=5)


if __name__ == "__main__":
    main()
