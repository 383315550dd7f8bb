"""Parquet files in memory, for a store to write in one piece."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

Rows = Sequence[Mapping[str, Any]]


def parquet_bytes(rows: Rows, schema: pa.Schema | None = None, **options: Any) -> bytes:
    return groups_as_parquet([pa.Table.from_pylist(rows, schema)], **options)


def groups_as_parquet(groups: Sequence[pa.Table], **options: Any) -> bytes:
    """Encodes a file with a row group for each of `groups`.

    A table that grows must only gain groups at its end. pandas opens a file once for its index and again for its
    data, and an old index then still fits a file that was replaced in between.
    """
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(
        sink, groups[0].schema, use_dictionary=False, write_statistics=False, **options
    ) as writer:
        for group in filter(len, groups):
            writer.write_table(group)
    return bytes(sink.getvalue())
