"""Parquet files in memory, for a store to write in one piece."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

Rows = Sequence[Mapping[str, Any]]


def parquet_bytes(groups: Sequence[Rows], schema: pa.Schema | None = None, **options: Any) -> bytes:
    """A file with a row group for each of `groups`.

    A table that grows must only gain groups at its end. pandas opens a file once for its index and again for
    its data, and an old index then still fits a file that was replaced in between.
    """
    table = pa.Table.from_pylist(list(itertools.chain.from_iterable(groups)), schema)
    sink, start = pa.BufferOutputStream(), 0
    with pq.ParquetWriter(sink, table.schema, use_dictionary=False, write_statistics=False, **options) as writer:
        for rows in filter(None, groups):
            writer.write_table(table.slice(start, len(rows)))
            start += len(rows)
    return bytes(sink.getvalue())
