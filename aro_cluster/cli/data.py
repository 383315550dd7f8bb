"""`aro data inspect`, `shard` and `yolo`: check a dataset, or write it in another form."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from aro_cluster.cli.options import OUTPUT_FOLDER, given, json_option, splitting_flags
from aro_cluster.display.output import note, progress_bar, result, result_json

if TYPE_CHECKING:
    from aro_datasets.schema import Splitting


@click.group()
def data() -> None:
    """Check a dataset, or write it in another form.

    \b
    Example:
      aro data inspect my-dataset
    """


@data.command()
@click.argument("src")
@json_option
@click.option("--plots", type=OUTPUT_FOLDER, help="Draw labels.png and samples.jpg into this folder.")
@splitting_flags
def inspect(src: str, as_json: bool, plots: Path | None, **flags: Any) -> None:
    """Show what was read from SRC, and what was wrong with it.

    \b
    Example:
      aro data inspect my-dataset/data.yaml --plots pictures
    """
    from aro_cluster.display.data import open_with_progress, summary_lines

    dataset = open_with_progress(src, _splitting(flags))
    summary = dataset.summary
    if as_json:
        result_json(summary)
    else:
        result("\n".join(summary_lines(summary)))
    if summary.errors:
        raise click.ClickException(
            f"The dataset cannot be used until its errors ({len(summary.errors)}) are fixed."
        )
    if plots:
        from aro_datasets.dataset.overview import pictures_of
        from aro_datasets.storage.outputs import OutputFolder

        pictures = pictures_of(dataset)
        with OutputFolder(plots, "plots", shared=True) as folder:
            folder.refuse_taken(plots / name for name in pictures)
            for name, picture in pictures.items():
                folder.place(name).write_bytes(picture)
                note(f"Drew {plots / name}")


@data.command()
@click.argument("src")
@click.argument("dest")
@splitting_flags
def shard(src: str, dest: str, **flags: Any) -> None:
    """Write SRC as Parquet shards to DEST, a folder or s3://bucket/prefix.

    \b
    Example:
      aro data shard my-dataset s3://bucket/datasets/reef
    """
    from aro_cluster.display.data import read_dataset
    from aro_datasets.dataset.shards import write_shards
    from aro_datasets.storage.store import open_store

    store = open_store(dest)
    dataset = read_dataset(src, _splitting(flags))
    with progress_bar("Sharding", dataset.summary.image_count) as advance:
        shards = write_shards(dataset, store, advance).manifest.shards
    result(f"{dataset.summary.image_count} images in {sum(map(len, shards.values()))} shards at {store.location}")


@data.command()
@click.argument("src")
@click.argument("folder", type=OUTPUT_FOLDER)
@splitting_flags
def yolo(src: str, folder: Path, **flags: Any) -> None:
    """Write SRC as the YOLO folder that Ultralytics' trials train on.

    \b
    Example:
      aro data yolo annotations.json my-dataset-yolo
    """
    from aro_cluster.display.data import read_dataset
    from aro_datasets.dataset.yolo_folder import replace_yolo

    result(str(replace_yolo(read_dataset(src, _splitting(flags)), folder.absolute())))


def _splitting(flags: dict[str, Any]) -> "Splitting":
    from aro_datasets.schema import Splitting

    return Splitting(**given(flags))
