"""Sends `job_program.py` to a cluster through Ray's Jobs API, from the user's machine."""

import dataclasses
import json
import logging
import os
import shlex
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

import ray
import requests
from ray.exceptions import AuthenticationError
from ray.job_submission import JobSubmissionClient

from aro_cluster.tune.cluster.preflight import Needs
from aro_cluster.tune.cluster.startup import our_packages
from aro_cluster.versions import require_ray
from aro_datasets.errors import AroError
from aro_datasets.redaction import redacted

_TIMEOUT_SECONDS = (10, 120)
"""For connecting, and for the answer."""
_OUTPUT_TAIL = 2000
_TOKEN_HINT = (
    "Set RAY_AUTH_MODE=token, and put the cluster's token in RAY_AUTH_TOKEN or ~/.ray/auth_token. "
    "KubeRay keeps it in the secret that has the cluster's name, under auth_token."
)


class _Client(JobSubmissionClient):
    def _do_request(self, *arguments: Any, **options: Any) -> Any:
        options.setdefault("timeout", _TIMEOUT_SECONDS)  # Ray would wait for ever, and has no setting.
        return super()._do_request(*arguments, **options)


class JobsClient:
    """A client of the Jobs API at a dashboard's URL. Its errors name the cause and the remedy."""

    def __init__(self, url: str) -> None:
        """Raises unless the cluster answers, and lets us in."""
        require_ray(ray.__version__)
        if "@" in url:
            raise AroError(f"Keep credentials out of --address. {_TOKEN_HINT}")
        if urlsplit(url).scheme not in ("http", "https"):
            raise AroError(
                f"--address must be the URL of Ray's dashboard, such as http://127.0.0.1:8265, not {url}."
            )
        self.url = url
        # Either variable would silently send the job to another cluster.
        with self._explained(), mock.patch.dict(os.environ, RAY_ADDRESS="", RAY_API_SERVER_ADDRESS=""):
            self._client = _Client(url)

    def submit(self, driver_id: str, needs: Needs) -> str:
        """Starts a job, and returns its id. It gets our code, and nothing from this machine's environment."""
        command = ["python", "-m", "aro_cluster.job_program", driver_id, json.dumps(dataclasses.asdict(needs))]
        environment = {
            "py_modules": our_packages(),
            "excludes": ["__pycache__"],
            "env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": "20"},
        }
        with self._explained(), _quiet_ray():
            return self._client.submit_job(
                entrypoint=f"exec {shlex.join(command)}", runtime_env=environment, submission_id=f"aro-{driver_id}"
            )

    def has_ended(self, job: str) -> bool:
        with self._explained():
            return self._client.get_job_status(job).is_terminal()

    def failure(self, job: str) -> str:
        """Says why a job failed, from its output. It is for a job that could not write to the run's log."""
        with self._explained():
            output, verdict = self._client.get_job_logs(job), self._client.get_job_info(job).message or ""
        output = redacted(output)
        _, found, error = output.rpartition("\nError: ")
        ended = (
            f"The job ended early: {verdict.partition(', last available logs')[0].rstrip('.')}. Its output ends:"
        )
        return redacted(error[:_OUTPUT_TAIL] if found else f"{ended}\n{output[-_OUTPUT_TAIL:]}").strip()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            try:
                yield
            except AuthenticationError as error:
                raise AroError(self._refusal()) from error
        except (OSError, RuntimeError, ValueError, KeyError) as error:
            cause = redacted(str(error))[:300].rstrip(".")
            raise AroError(
                f"The cluster at {self.url} does not answer as Ray's Jobs API: {cause}. "
                "Check the address, and the tunnel if there is one."
            ) from error

    def _refusal(self) -> str:
        """Asks the cluster what it wants. Without a token, Ray raises before it has sent anything."""
        answer = requests.get(f"{self.url.rstrip('/')}/api/authentication_mode", timeout=_TIMEOUT_SECONDS)
        answer.raise_for_status()
        if answer.json()["authentication_mode"] == "disabled":
            return (
                f"The cluster at {self.url} has authentication off, and takes only clients that have it off too. "
                "Set RAY_AUTH_MODE=disabled."
            )
        return f"The cluster at {self.url} needs its token, and ours is missing or wrong. {_TOKEN_HINT}"


@contextmanager
def _quiet_ray() -> Iterator[None]:
    """Silences Ray, which would log each package that it uploads."""
    with ExitStack() as stack:
        for handler in logging.getLogger("ray").handlers:
            stack.enter_context(mock.patch.object(handler, "level", logging.ERROR))
        yield
