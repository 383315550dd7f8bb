"""A store on any S3 server, configured as the AWS command line is."""

from collections.abc import Iterator
from contextlib import contextmanager

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from aro_datasets.errors import AroError, MissingObjectError, StoreError
from aro_datasets.store import Store

_SETTINGS_HINT = "Check the bucket, the AWS credentials and AWS_ENDPOINT_URL."
_CONFLICT_ATTEMPTS = 5


class S3Store(Store):
    def __init__(self, bucket: str, prefix: str) -> None:
        if "@" in bucket:
            raise AroError("Keep credentials out of s3:// locations. Set AWS_PROFILE or AWS_ACCESS_KEY_ID.")
        self._bucket = bucket
        self._prefix = "".join(f"{part}/" for part in prefix.split("/") if part)
        self.location = f"s3://{bucket}/{self._prefix}".rstrip("/")
        config = Config(retries={"mode": "standard"}, connect_timeout=10, max_pool_connections=32)
        with self._explained(""):
            self._client = boto3.Session().client("s3", config=config)

    def read(self, key: str) -> bytes:
        with self._explained(key):
            return self._client.get_object(Bucket=self._bucket, Key=self._prefix + key)["Body"].read()

    def write(self, key: str, data: bytes) -> None:
        with self._explained(key):
            self._client.put_object(Bucket=self._bucket, Key=self._prefix + key, Body=data)

    def create(self, key: str, data: bytes) -> bool:
        with self._explained(key):
            for _ in range(_CONFLICT_ATTEMPTS):
                try:
                    self._client.put_object(
                        Bucket=self._bucket, Key=self._prefix + key, Body=data, IfNoneMatch="*"
                    )
                except ClientError as error:
                    if _code(error) == "PreconditionFailed":
                        return False
                    # AWS answers so while a racing write is undecided, and asks for a retry.
                    if _code(error) != "ConditionalRequestConflict":
                        raise
                else:
                    return True
        raise StoreError(f"{self.locate(key)}: another process keeps writing this key.")

    def delete(self, key: str) -> None:
        with self._explained(key):
            self._client.delete_object(Bucket=self._bucket, Key=self._prefix + key)

    def names(self, folder: str = "") -> list[str]:
        prefix = f"{self._prefix}{folder}/" if folder else self._prefix
        paginator = self._client.get_paginator("list_objects_v2")
        keys: list[str] = []
        with self._explained(folder):
            for page in paginator.paginate(Bucket=self._bucket, Prefix=prefix, Delimiter="/"):
                keys += [item["Key"] for item in page.get("Contents", [])]
                keys += [item["Prefix"] for item in page.get("CommonPrefixes", [])]
        return sorted(key.removeprefix(prefix).rstrip("/") for key in keys if key != prefix)

    @contextmanager
    def _explained(self, key: str) -> Iterator[None]:
        try:
            yield
        except (ClientError, BotoCoreError, ValueError) as error:
            if isinstance(error, ClientError) and _code(error) == "NoSuchKey":
                raise MissingObjectError(f"{self.locate(key)} does not exist.") from error
            raise StoreError(f"{self.locate(key)}: {str(error).rstrip('.')}. {_SETTINGS_HINT}") from error


def _code(error: ClientError) -> str:
    return error.response.get("Error", {}).get("Code", "")
