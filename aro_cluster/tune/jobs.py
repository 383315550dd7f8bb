"""A cluster's Jobs API, from any machine."""

import dataclasses
import json
import logging
import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

from ray.exceptions import AuthenticationError
from ray.job_submission import JobSubmissionClient

from aro_cluster.tune.preflight import Needs
from aro_cluster.tune.startup import our_packages
from aro_datasets.errors import AroError
from aro_datasets.redaction import redacted

_CONNECT_SECONDS, _ANSWER_SECONDS = 10, 120
_OUTPUT_TAIL = 2000
_TOKEN_HINT = "Set RAY_AUTH_MODE=token, and put the cluster's token in RAY_AUTH_TOKEN or ~/.ray/auth_token."


class _Client(JobSubmissionClient):
    def _do_request(self, *arguments: Any, **options: Any) -> Any:
        options.setdefault("timeout", (_CONNECT_SECONDS, _ANSWER_SECONDS))  # Ray would wait for ever.
        return super()._do_request(*arguments, **options)


class Jobs:
    def __init__(self, url: str) -> None:
        """Raises unless the cluster answers, and lets us in."""
        if "@" in url:
            raise AroError(f"Keep credentials out of --address. {_TOKEN_HINT}")
        if urlsplit(url).scheme not in ("http", "https"):
            raise AroError(
                f"--address must be the URL of Ray's dashboard, such as http://127.0.0.1:8265, not {url}."
            )
        self.url = url
        logging.getLogger("ray.dashboard.modules.dashboard_sdk").setLevel(logging.ERROR)
        logging.getLogger("ray._private.runtime_env.packaging").setLevel(logging.ERROR)
        # Either variable would silently send the job to another cluster.
        with self._explained(), mock.patch.dict(os.environ, RAY_ADDRESS="", RAY_API_SERVER_ADDRESS=""):
            self._client = _Client(url)
            self._client._package_exists("gcs://_ray_pkg_none.zip")  # Unlike the version, this needs the token.

    def submit(self, driver_id: str, needs: Needs) -> str:
        """Returns the job's id. The job gets our code, and nothing from this machine's environment."""
        command = ["python", "-m", "aro_cluster.tune.job", driver_id, json.dumps(dataclasses.asdict(needs))]
        environment = {
            "py_modules": our_packages(),
            "excludes": ["__pycache__"],
            "env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": "20"},
        }
        with self._explained():
            return self._client.submit_job(
                entrypoint=f"exec {shlex.join(command)}", runtime_env=environment, submission_id=f"aro-{driver_id}"
            )

    def has_ended(self, job: str) -> bool:
        with self._explained():
            return self._client.get_job_status(job).is_terminal()

    def failure(self, job: str) -> str:
        """For a job that left no error in the run's log."""
        with self._explained():
            output, verdict = self._client.get_job_logs(job), self._client.get_job_info(job).message or ""
        _, found, error = output.rpartition("\nError: ")
        ended = (
            f"The job ended early: {verdict.partition(', last available logs')[0].rstrip('.')}. Its output ends:"
        )
        return redacted(error[:_OUTPUT_TAIL] if found else f"{ended}\n{output[-_OUTPUT_TAIL:]}").strip()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except AuthenticationError as error:
            raise AroError(f"The cluster at {self.url} refused us. {_TOKEN_HINT}") from error
        except (OSError, RuntimeError, ValueError, KeyError) as error:
            cause = redacted(str(error))[:300].rstrip(".")
            raise AroError(
                f"The cluster at {self.url} does not answer as Ray's Jobs API: {cause}. "
                "Check the address, and the tunnel if there is one."
            ) from error
