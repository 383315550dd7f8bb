"""A store on any S3 server, configured as the AWS command line is."""

import hashlib
import logging
import random
import threading
import time
from collections.abc import Callable
from typing import TypeVar

import boto3
from botocore import exceptions
from botocore.config import Config

from aro_datasets.environment import seconds
from aro_datasets.errors import AroError, MissingObjectError, StoreError
from aro_datasets.redaction import redacted
from aro_datasets.store import Store

_SETTINGS_HINT = "Check the bucket, the AWS credentials and AWS_ENDPOINT_URL."
_PATIENCE_SECONDS = 300
_LONGEST_PAUSE = 4
_BUSY_STATUSES = (429, 500, 502, 503, 504)
# AWS gives the second while a racing write is undecided.
_BUSY_CODES = ("RequestTimeout", "ConditionalRequestConflict")
_NO_ANSWER = (exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError)

Result = TypeVar("Result")


class S3Store(Store):
    """It waits out an outage, once the server is known to exist. A wrong address fails at once."""

    def __init__(self, bucket: str, prefix: str, known: bool = False) -> None:
        if "@" in bucket:
            raise AroError("Keep credentials out of s3:// locations. Set AWS_PROFILE or AWS_ACCESS_KEY_ID.")
        self._bucket, self._known = bucket, known
        self._prefix = "".join(f"{part}/" for part in prefix.split("/") if part)
        self.location = f"s3://{bucket}/{self._prefix}".rstrip("/")
        self._patience, self._given_up = seconds("ARO_S3_PATIENCE", _PATIENCE_SECONDS), threading.Event()
        self._warned = False
        config = Config(retries={"mode": "standard"}, connect_timeout=10, read_timeout=30, max_pool_connections=32)
        try:
            self._client = boto3.Session().client("s3", config=config)
        except (exceptions.BotoCoreError, ValueError) as error:
            raise self._explained("", error, _SETTINGS_HINT) from error

    def read(self, key: str) -> bytes:
        return self._request(
            key, lambda: self._client.get_object(Bucket=self._bucket, Key=self._prefix + key)["Body"].read()
        )

    def write(self, key: str, data: bytes) -> None:
        self._request(key, lambda: self._client.put_object(Bucket=self._bucket, Key=self._prefix + key, Body=data))

    def create(self, key: str, data: bytes) -> bool:
        def put_if_absent() -> bool:
            try:
                self._client.put_object(Bucket=self._bucket, Key=self._prefix + key, Body=data, IfNoneMatch="*")
            except exceptions.ClientError as error:
                if _code(error) != "PreconditionFailed":
                    raise
                return False
            return True

        return self._request(key, put_if_absent)

    def delete(self, key: str) -> None:
        self._request(key, lambda: self._client.delete_object(Bucket=self._bucket, Key=self._prefix + key))

    def names(self, folder: str = "") -> list[str]:
        prefix = f"{self._prefix}{folder}/" if folder else self._prefix
        paginator = self._client.get_paginator("list_objects_v2")
        pages = self._request(
            folder, lambda: list(paginator.paginate(Bucket=self._bucket, Prefix=prefix, Delimiter="/"))
        )
        keys = [item["Key"] for page in pages for item in page.get("Contents", [])]
        keys += [item["Prefix"] for page in pages for item in page.get("CommonPrefixes", [])]
        return sorted(key.removeprefix(prefix).rstrip("/") for key in keys if key != prefix)

    def holds(self, key: str, data: bytes) -> bool:
        """Without a download, unless encryption has made the ETag something other than an MD5."""
        try:
            head = self._request(
                key, lambda: self._client.head_object(Bucket=self._bucket, Key=self._prefix + key)
            )
        except MissingObjectError:
            return False
        digest = hashlib.md5(data, usedforsecurity=False).hexdigest()
        return head["ETag"].strip('"') == digest or super().holds(key, data)

    def stop_waiting(self) -> None:
        self._given_up.set()

    def _request(self, key: str, send: Callable[[], Result]) -> Result:
        began, pause = time.monotonic(), 0.25
        while True:
            try:
                result = send()
            except (exceptions.ClientError, exceptions.BotoCoreError, ValueError) as error:
                self._known |= isinstance(error, exceptions.ClientError)
                if _code(error) in ("NoSuchKey", "404"):
                    raise MissingObjectError(f"{self.locate(key)} does not exist.") from error
                if not (self._known and _may_pass(error)):
                    raise self._explained(key, error, _SETTINGS_HINT) from error
                self._warn_once()
                waited = time.monotonic() - began
                if waited >= self._patience or self._given_up.wait(pause * random.uniform(0.5, 1)):
                    raise self._explained(key, error, f"S3 has been unavailable for {waited:.0f} s.") from error
                pause = min(2 * pause, _LONGEST_PAUSE)
            else:
                self._known, self._warned = True, False
                return result

    def _warn_once(self) -> None:
        if not (self._warned or self._given_up.is_set()):
            self._warned = True
            logging.getLogger(__name__).warning("S3 is unavailable. Waiting up to %.0f s.", self._patience)

    def _explained(self, key: str, error: Exception, advice: str) -> StoreError:
        return StoreError(f"{self.locate(key)}: {redacted(str(error)).rstrip('.')}. {advice}")


def _code(error: Exception) -> str:
    return error.response.get("Error", {}).get("Code", "") if isinstance(error, exceptions.ClientError) else ""


def _may_pass(error: Exception) -> bool:
    if isinstance(error, exceptions.ClientError):
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        return status in _BUSY_STATUSES or _code(error) in _BUSY_CODES
    return isinstance(error, _NO_ANSWER)
