"""A store on any S3 server, configured as the AWS command line is."""

import base64
import hashlib
import logging
import random
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import TYPE_CHECKING, Any

import boto3
import botocore.session
from botocore import exceptions
from botocore.config import Config

from aro_datasets.errors import AroError, MissingObjectError, StoreError
from aro_datasets.host.environment import seconds
from aro_datasets.redaction import redacted
from aro_datasets.storage.store import Store

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_SETTINGS_HINT = "Check the bucket, the AWS credentials and AWS_ENDPOINT_URL."
_CREATE_HINT = (
    "A run needs a server that honours If-None-Match, or two drivers could overwrite each other's records. "
    "Upgrade the server, or keep the run on another one or in a shared folder."
)
_HINTS = {
    "RequestTimeTooSkewed": "Set this machine's clock.",
    "NotImplemented": f"The server lacks a part of S3. {_CREATE_HINT}",
}
_PATIENCE_SECONDS = 300
_CREDENTIALS_SECONDS = 4
"""For a slow metadata service to give the machine's role. botocore allows it one try, of one second."""
_LONGEST_PAUSE = 4
_BUSY_STATUSES = (429, 500, 502, 503, 504)
# AWS gives the second while a racing write is undecided, and the third for data damaged on its way.
_BUSY_CODES = ("RequestTimeout", "ConditionalRequestConflict", "BadDigest")
_NO_CREDENTIALS = (exceptions.NoCredentialsError, exceptions.CredentialRetrievalError)
_NO_ANSWER = (exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError)


class S3Store(Store):
    """A store under an S3 prefix. It waits out an outage once the server has answered; a wrong address fails."""

    def __init__(self, bucket: str, prefix: str, known: bool = False) -> None:
        if "@" in bucket:
            raise AroError("Keep credentials out of s3:// locations. Set AWS_PROFILE or AWS_ACCESS_KEY_ID.")
        self._bucket, self._known = bucket, known
        self._prefix = "".join(f"{part}/" for part in prefix.split("/") if part)
        self.location = f"s3://{bucket}/{self._prefix}".rstrip("/")
        self._patience, self._given_up = seconds("ARO_S3_PATIENCE", _PATIENCE_SECONDS), threading.Event()
        self._warned = self._create_checked = self._slow_credentials = False
        self._connection: S3Client | None = None
        self._connecting = threading.Lock()
        try:
            with suppress(*_NO_CREDENTIALS):  # The first request tries again.
                self._client()
        except (exceptions.BotoCoreError, ValueError) as error:
            raise self._explained("", error, _SETTINGS_HINT) from error

    def read(self, key: str) -> bytes:
        return self._request(key, lambda: self._client().get_object(**self._address(key))["Body"].read())

    def read_from(self, key: str, start: int) -> bytes:
        if not start:
            return self.read(key)

        def get() -> bytes:
            # A range that begins at the end would be refused.
            reply = self._client().get_object(**self._address(key), Range=f"bytes={start - 1}-")
            return reply["Body"].read()[1 if "ContentRange" in reply else start :]

        return self._request(key, get)

    def read_with_age(self, key: str) -> tuple[bytes, float]:
        def get() -> tuple[bytes, float]:
            reply = self._client().get_object(**self._address(key))
            date = reply["ResponseMetadata"]["HTTPHeaders"].get("date")
            now = parsedate_to_datetime(date).timestamp() if date else time.time()
            return reply["Body"].read(), now - reply["LastModified"].timestamp()

        return self._request(key, get)

    def write(self, key: str, data: bytes) -> None:
        self._request(key, lambda: self._put(key, data))

    def create(self, key: str, data: bytes) -> bool:
        def put_if_absent() -> bool:
            try:
                self._put(key, data, IfNoneMatch="*")
            except exceptions.ClientError as error:
                if _code(error) != "PreconditionFailed":
                    raise
                return False
            return True

        return self._request(key, put_if_absent)

    def check_create(self, folder: str) -> None:
        if self._create_checked:
            return
        key = f"{folder}/{uuid.uuid4().hex}.probe"
        self.write(key, b"first")
        try:
            if self.create(key, b"second"):
                raise StoreError(f"The server of {self.location} ignores conditional writes. {_CREATE_HINT}")
        finally:
            self.delete(key)
        self._create_checked = True

    def delete(self, key: str) -> None:
        self._request(key, lambda: self._client().delete_object(**self._address(key)))

    def names(self, folder: str = "") -> list[str]:
        prefix = f"{self._prefix}{folder}/" if folder else self._prefix
        pages = self._request(
            folder,
            lambda: list(
                self._client()
                .get_paginator("list_objects_v2")
                .paginate(Bucket=self._bucket, Prefix=prefix, Delimiter="/")
            ),
        )
        keys = [item["Key"] for page in pages for item in page.get("Contents", [])]
        keys += [item["Prefix"] for page in pages for item in page.get("CommonPrefixes", [])]
        return sorted(key.removeprefix(prefix).rstrip("/") for key in keys if key != prefix)

    def holds(self, key: str, data: bytes) -> bool:
        """Compares by the ETag, and downloads only if that is not the data's MD5, as under encryption."""
        try:
            head = self._request(key, lambda: self._client().head_object(**self._address(key)))
        except MissingObjectError:
            return False
        digest = hashlib.md5(data, usedforsecurity=False).hexdigest()
        return head["ETag"].strip('"') == digest or super().holds(key, data)

    def stop_waiting(self) -> None:
        self._given_up.set()

    def _address(self, key: str) -> dict[str, Any]:
        return {"Bucket": self._bucket, "Key": self._prefix + key}

    def _put(self, key: str, data: bytes, **conditions: Any) -> None:
        digest = base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()
        self._client().put_object(**self._address(key), Body=data, ContentMD5=digest, **conditions)

    def _client(self) -> "S3Client":
        with self._connecting:
            self._connection = self._connection or _connect(self._slow_credentials)
            return self._connection

    def _request[Result](self, key: str, send: Callable[[], Result]) -> Result:
        """Sends a request, repeats it while the fault may pass, and raises our own errors."""
        began, pause = time.monotonic(), 0.25
        while True:
            try:
                result = send()
            except (exceptions.ClientError, exceptions.BotoCoreError, ValueError) as error:
                self._known |= isinstance(error, exceptions.ClientError)
                if _code(error) in ("NoSuchKey", "404"):
                    raise MissingObjectError(f"{self.locate(key)} does not exist.") from error
                waited, hint = time.monotonic() - began, _HINTS.get(_code(error), _SETTINGS_HINT)
                if isinstance(error, _NO_CREDENTIALS):
                    # A client looks for credentials only when it is made.
                    self._connection, self._slow_credentials = None, True
                    patience = self._patience if self._known else min(self._patience, _CREDENTIALS_SECONDS)
                elif self._known and _may_pass(error):
                    self._warn_once()
                    patience, hint = self._patience, f"S3 has been unavailable for {waited:.0f} s."
                else:
                    patience = 0
                if waited >= patience or self._given_up.wait(pause * random.uniform(0.5, 1)):
                    raise self._explained(key, error, hint) from error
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


def _connect(slow_credentials: bool) -> "S3Client":
    session = botocore.session.get_session()
    if slow_credentials:
        timeout = max(session.get_config_variable("metadata_service_timeout"), _CREDENTIALS_SECONDS)
        session.set_config_variable("metadata_service_timeout", timeout)
    config = Config(
        retries={"mode": "standard"},
        connect_timeout=10,
        read_timeout=30,
        max_pool_connections=32,
        # Many servers reject boto3's checksum trailers, or store them as data. All know Content-MD5.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    return boto3.Session(botocore_session=session).client("s3", config=config)


def _code(error: Exception) -> str:
    return error.response.get("Error", {}).get("Code", "") if isinstance(error, exceptions.ClientError) else ""


def _may_pass(error: Exception) -> bool:
    if isinstance(error, exceptions.ClientError):
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        return status in _BUSY_STATUSES or _code(error) in _BUSY_CODES
    return isinstance(error, _NO_ANSWER)
