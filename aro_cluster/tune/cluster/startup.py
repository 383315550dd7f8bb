"""Starts a private Ray, or joins the user's cluster."""

import logging
import os
import re
import secrets
import signal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from unittest import mock

import ray

from aro_cluster.versions import require_ray
from aro_datasets.errors import AroError
from aro_datasets.host.machine import cores, total_memory, visible_gpus
from aro_datasets.storage.cache import absolute_path_settings

_PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, it binds Ray to loopback on Linux too.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled://",
}
_LEAVE_THE_CORES_TO_TRIALS = {
    "RAY_worker_niceness": "0",
    # It would start a worker for every core, and a search needs one for every slot.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # These serve a dashboard, an autoscaler or other nodes.
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_gpu_metrics_collection": "0",
    "RAY_enable_ray_event": "0",
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_gcs_pull_resource_loads_period_milliseconds": "60000",
    "REPORTER_UPDATE_INTERVAL_MS": "3600000",
    "AUTOSCALER_UPDATE_INTERVAL_S": "3600",
}
_OBJECT_STORE_BYTES = 200 << 20  # Trials exchange only small reports.
_PLAIN_PATH = re.compile(r"/[\w/.-]{0,33}", re.ASCII)
"""Ray adds 68 bytes to it for a socket, whose whole path may have 103, and reads it back as ASCII."""
_SHORT_FOLDERS = ("/tmp", "/var/tmp", "/dev/shm")


def our_packages() -> list[str]:
    """The folders of our three packages, for Ray to ship."""
    return [import_module(name).__path__[0] for name in ("aro_cluster", "aro_detector", "aro_datasets")]


@contextmanager
def ray_started(address: str | None) -> Iterator[None]:
    """Joins the cluster at `address`, or starts a private Ray. One that is already started is used, and left."""
    require_ray(ray.__version__)
    if ray.is_initialized():
        yield
        return
    on_sigterm = signal.getsignal(signal.SIGTERM)
    with _joined(address) if address else _embedded():
        if signal.getsignal(signal.SIGTERM) is not on_sigterm:  # Ray puts in a handler of its own.
            signal.signal(signal.SIGTERM, on_sigterm or signal.SIG_DFL)
        yield


@contextmanager
def _embedded() -> Iterator[None]:
    temporary = tempfile.gettempdir()
    with (
        _by_plain_path(temporary) as for_trials,  # Their data loaders make sockets too.
        _by_plain_path(os.environ.get("RAY_TMPDIR") or temporary) as for_ray,
        mock.patch.dict(
            os.environ,
            _LEAVE_THE_CORES_TO_TRIALS | dict(os.environ) | _PRIVATE | absolute_path_settings(),
            TMPDIR=for_trials,
            RAY_TMPDIR=for_ray,
        ),
        _own_token(),
        # Ray reads the loopback setting when it is imported, which has happened by now.
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        # With the dashboard off, Ray still starts that process to gather usage statistics, and with those off
        # it still asks cloud metadata addresses where it is. There is no setting against it.
        mock.patch("ray._private.services.start_api_server", return_value=("", None)),
    ):
        try:
            ray.init(
                address="local",
                num_cpus=cores(),
                # Ray would take the usual way to hide all GPUs for the name of one.
                num_gpus=0 if visible_gpus() == [] else None,
                include_dashboard=False,
                object_store_memory=_OBJECT_STORE_BYTES,
                logging_level=logging.ERROR,
                log_to_driver=False,
                _memory=total_memory(),
            )
            yield
        finally:
            ray.shutdown()


@contextmanager
def _own_token() -> Iterator[None]:
    """Closes the private Ray to other users. Left alone, Ray would write a token under HOME, and say so."""
    forget_token = ray._raylet.AuthenticationTokenLoader.instance().reset_cache  # type: ignore[attr-defined]
    with mock.patch.dict(os.environ, RAY_AUTH_TOKEN=secrets.token_hex()):
        forget_token()  # The program may use a cluster's token before or afterwards.
        try:
            yield
        finally:
            forget_token()


@contextmanager
def _by_plain_path(folder: str) -> Iterator[str]:
    """Yields the folder's own path if Ray can use it, or else a short link to it."""
    folder = str(Path(folder).absolute())
    if _PLAIN_PATH.fullmatch(folder) or os.name == "nt":
        yield folder
        return
    short = next((each for each in _SHORT_FOLDERS if os.access(each, os.W_OK)), None)
    if short is None:
        raise AroError(f"Ray cannot use {folder}. Set TMPDIR to a folder whose path is at most 34 plain letters.")
    Path(folder).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="aro-", dir=short) as holder:
        (link := Path(holder, "tmp")).symlink_to(folder)
        yield str(link)


@contextmanager
def _joined(address: str) -> Iterator[None]:
    try:
        try:
            ray.init(
                address,
                runtime_env={"py_modules": our_packages()},
                logging_level=logging.ERROR,
                log_to_driver=False,
            )
        except (ConnectionError, RuntimeError, ValueError, ray.exceptions.AuthenticationError) as error:
            raise AroError(f"Could not join the Ray cluster at {address}: {error}") from error
        yield
    finally:
        ray.shutdown()
