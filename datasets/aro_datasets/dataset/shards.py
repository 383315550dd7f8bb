"""Shards: Parquet files named by their content, and a manifest that is written last."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from aro_datasets.dataset.source import Progress, Source
from aro_datasets.errors import AroError, refuse_newer
from aro_datasets.host.machine import cores
from aro_datasets.images import in_parallel
from aro_datasets.schema import Annotation, Dataset, Sample, Splitting, Summary
from aro_datasets.storage.cache import fetch, publish
from aro_datasets.storage.parquet import parquet_bytes
from aro_datasets.storage.store import Store, is_remote, open_store

FORMAT_VERSION = 1
MANIFEST_KEY = "manifest.json"
SHARD_BYTES = 64 << 20
_MOST_UPLOADS = 8
"""At once. Each holds its shard in memory about three times."""

_SCHEMA = pa.schema(
    {
        "name": pa.string(),
        "image": pa.binary(),
        "width": pa.int32(),
        "height": pa.int32(),
        "boxes": pa.list_(pa.list_(pa.float32(), 4)),
        "labels": pa.list_(pa.int32()),
        "crowd": pa.list_(pa.bool_()),
    }
)

ShardKey = Annotated[str, msgspec.Meta(pattern=r"^shards/[0-9a-f]{64}\.parquet$")]


class _Versioned(msgspec.Struct, frozen=True):
    aro_shards: int
    """The format version. The key also tells our manifest from any other."""


class Manifest(_Versioned, frozen=True):
    """A sharded dataset's summary, and each split's shards in order."""

    summary: Summary
    shards: dict[str, list[ShardKey]]


class ShardedDataset(Dataset):
    """A dataset that is read from shards, through the node cache."""

    def __init__(self, store: Store, manifest: Manifest) -> None:
        self.store = store
        self.manifest = manifest
        self.location = store.location
        self.summary = manifest.summary

    def _samples(self, split: str) -> Iterator[Sample]:
        for key in self.manifest.shards[split]:
            for row in pq.ParquetFile(pa.BufferReader(fetch(self.store, key))).read().to_pylist():
                annotation = Annotation(
                    row["width"],
                    row["height"],
                    np.array(row["boxes"], np.float32).reshape(-1, 4),
                    np.array(row["labels"], np.int32),
                    np.array(row["crowd"], np.bool_),
                )
                yield Sample(row["name"], row["image"], annotation)


def open_dataset(
    source: str, progress: Progress = lambda count, total: None, splitting: Splitting | None = None
) -> Dataset:
    """Opens shards, or a dataset in any format that has a reader."""
    store, splitting = open_store(source), splitting or Splitting()
    if manifest := _read_manifest(store):
        if splitting not in (Splitting(), manifest.summary.splitting):
            raise AroError(
                f"{store.location} holds shards, which keep their splits. "
                "Give --group and --resplit to `aro data shard`, with the dataset that they were made from."
            )
        return ShardedDataset(store, manifest)
    if is_remote(source):
        raise AroError(
            f"{store.location} holds no {MANIFEST_KEY} of ours. Write shards there with `aro data shard`."
        )
    return Source(Path(source), progress).dataset(splitting)


def write_shards(
    dataset: Dataset, store: Store, on_images: Callable[[int], None] = lambda count: None
) -> ShardedDataset:
    """Writes a dataset to `store`. Earlier shards there stay, because runs may refer to them."""
    dataset.refuse_errors()
    if _read_manifest(store) is None and set(store.names()) - {"shards"}:
        raise AroError(f"{store.location} already holds other files. Give a new or empty place for the shards.")
    shards: dict[str, list[str]] = {split: [] for split in dataset.summary.splits}

    def upload(samples: list[Sample]) -> tuple[str, int]:
        return publish(store, "shards", _encode(samples), ".parquet"), len(samples)

    try:
        for split, keys in shards.items():
            for key, count in in_parallel(upload, _in_groups(dataset.samples(split)), min(cores(), _MOST_UPLOADS)):
                keys.append(key)
                on_images(count)
    except BaseException:
        store.stop_waiting()  # Or the other uploads would hold up the exit.
        raise
    # Examples are paths on this machine, which readers of the shards have no use for.
    notes = [msgspec.structs.replace(note, examples=[]) for note in dataset.summary.notes]
    manifest = Manifest(
        FORMAT_VERSION, msgspec.structs.replace(dataset.summary, format="shards", notes=notes), shards
    )
    store.write(MANIFEST_KEY, msgspec.json.format(msgspec.json.encode(manifest)))
    return ShardedDataset(store, manifest)


def _read_manifest(store: Store) -> Manifest | None:
    data = store.read_optional(MANIFEST_KEY)
    if data is None or b'"aro_shards"' not in data:
        return None
    try:
        refuse_newer(msgspec.json.decode(data, type=_Versioned).aro_shards, FORMAT_VERSION, store.location)
        return msgspec.json.decode(data, type=Manifest)
    except msgspec.DecodeError as error:
        raise AroError(f"{store.locate(MANIFEST_KEY)} is damaged ({error}). Delete it and shard again.") from error


def _in_groups(samples: Iterable[Sample]) -> Iterator[list[Sample]]:
    """Cuts the samples into groups of at most one shard's size."""
    group: list[Sample] = []
    size = 0
    for sample in samples:
        if group and size + len(sample.image) > SHARD_BYTES:
            yield group
            group, size = [], 0
        group.append(sample)
        size += len(sample.image)
    if group:
        yield group


def _encode(samples: list[Sample]) -> bytes:
    rows = [
        {
            "name": sample.name,
            "image": sample.image,
            "width": sample.annotation.width,
            "height": sample.annotation.height,
            "boxes": sample.annotation.boxes.tolist(),
            "labels": sample.annotation.labels,
            "crowd": sample.annotation.crowd,
        }
        for sample in samples
    ]
    return parquet_bytes(rows, _SCHEMA, compression="none")  # Images are compressed already.
