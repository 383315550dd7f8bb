"""aro data inspect, aro data shard"""

from typing import TYPE_CHECKING

import click

from aro_cluster.cli.options import json_option
from aro_cluster.cli.output import note, progress_bar, result, result_json, table

if TYPE_CHECKING:
    from aro_datasets.dataset import Dataset, Summary


@click.group()
def data() -> None:
    """Check a dataset, or write it as shards."""


@data.command()
@click.argument("src")
@json_option
def inspect(src: str, as_json: bool) -> None:
    """Show what was read from SRC, and what was wrong with it.

    \b
    Example:
      aro data inspect my-dataset/data.yaml
    """
    from aro_datasets.shards import open_dataset

    summary = open_dataset(src).summary
    if as_json:
        result_json(summary)
    else:
        result("\n".join(_report(summary)))
    if summary.errors:
        raise click.ClickException(
            f"The dataset cannot be used until its errors ({len(summary.errors)}) are fixed."
        )


@data.command()
@click.argument("src")
@click.argument("dest")
def shard(src: str, dest: str) -> None:
    """Write SRC as Parquet shards to DEST, a folder or s3://bucket/prefix.

    \b
    Example:
      aro data shard my-dataset s3://bucket/datasets/reef
    """
    from aro_datasets.shards import write_shards
    from aro_datasets.store import open_store

    store = open_store(dest)
    dataset = read_dataset(src)
    with progress_bar("Sharding", dataset.summary.image_count) as advance:
        shards = write_shards(dataset, store, advance).manifest.shards
    result(f"{dataset.summary.image_count} images in {sum(map(len, shards.values()))} shards at {store.location}")


def read_dataset(src: str) -> "Dataset":
    """Open a dataset for use, and say what was corrected in it."""
    from aro_datasets.shards import open_dataset

    dataset = open_dataset(src)
    dataset.refuse_errors()
    summary = dataset.summary
    counts = ", ".join(f"{each.images} {split}" for split, each in summary.splits.items())
    note(f"Data: {counts} images; {len(summary.classes)} classes.")
    for each in summary.notes:
        note(f"  {each.what}: {each.count}")
    return dataset


def _report(summary: "Summary") -> list[str]:
    splits = summary.splits.values()
    rows: list[tuple[str, list[str] | list[int]]] = [
        ("", list(summary.splits)),
        ("images", [each.images for each in splits]),
        ("backgrounds", [each.backgrounds for each in splits]),
        ("boxes", [each.boxes for each in splits]),
        *(
            (f"  {name}", [each.boxes_per_class[label] for each in splits])
            for label, name in enumerate(summary.classes)
        ),
    ]
    lines = [f"Format: {summary.format}", "", *table([[name, *cells] for name, cells in rows])]
    for each in summary.notes:
        lines += ["", f"{each.what.capitalize()}: {each.count}", *(f"  {place}" for place in each.examples)]
    if summary.errors:
        lines += ["", "Errors:", *(f"  {error}" for error in summary.errors)]
    return lines
