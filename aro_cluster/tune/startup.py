"""Starting a private Ray, or joining the user's cluster."""

import logging
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import ray
from ray._private import ray_constants, services
from ray.exceptions import AuthenticationError

import aro_cluster
import aro_datasets
import aro_detector
from aro_datasets.errors import AroError

_PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, it binds Ray to loopback on Linux too.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled://",
}
_OBJECT_STORE_BYTES = 200 << 20  # Trials exchange only small reports.


def our_packages() -> list[str]:
    """Their folders, for Ray to ship."""
    return [package.__path__[0] for package in (aro_cluster, aro_detector, aro_datasets)]


@contextmanager
def ray_started(address: str | None) -> Iterator[None]:
    """A Ray that the calling program has already started is used as it is, and left running."""
    if ray.is_initialized():
        yield
        return
    on_sigterm = signal.getsignal(signal.SIGTERM)
    with _joined(address) if address else _embedded():
        if signal.getsignal(signal.SIGTERM) is not on_sigterm:  # Ray puts in a handler of its own.
            signal.signal(signal.SIGTERM, on_sigterm)
        yield


@contextmanager
def _embedded() -> Iterator[None]:
    with (
        mock.patch.dict(os.environ, _PRIVATE),
        # Ray reads the loopback setting when it is imported, which has happened by now.
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # With the dashboard off, Ray still starts that process to gather usage statistics, and with those off
        # it still asks cloud metadata addresses where it is. There is no setting against it.
        mock.patch.object(services, "start_api_server", return_value=("", None)),
    ):
        try:
            ray.init(
                address="local",
                include_dashboard=False,
                object_store_memory=_OBJECT_STORE_BYTES,
                logging_level=logging.ERROR,
                log_to_driver=False,
            )
            yield
        finally:
            ray.shutdown()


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
        except (ConnectionError, RuntimeError, ValueError, AuthenticationError) as error:
            raise AroError(f"Could not join the Ray cluster at {address}: {error}") from error
        yield
    finally:
        ray.shutdown()
