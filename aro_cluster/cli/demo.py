"""`aro demo`: runs the main commands in turn, on generated images."""

import shlex
from pathlib import Path

import click

from aro_cluster.display.output import note, result

_SEARCH = "--model wbi-yolosf-n --backbone none --imgsz 96 --epochs 6 --budget 8 --population 3 --slots 2"


@click.command()
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), default="aro-demo", show_default=True)
@click.pass_context
def demo(context: click.Context, out: Path) -> None:
    """Run the whole job on generated images. No download, no GPU.

    \b
    Example:
      aro demo --out my-demo
    """
    from aro_datasets.storage.markers import DEMO_MARKER, DEMO_NOTICE, is_demo
    from aro_datasets.storage.store import FolderStore
    from aro_datasets.synthetic import generate

    store = FolderStore(out)
    if store.names() and not is_demo(store.root):
        raise click.ClickException(f"{store.location} holds other files. Give a new or empty folder for --out.")
    store.write(DEMO_MARKER, f"{DEMO_NOTICE}\n".encode())
    images, shards, run, hyp, final = map(store.locate, ("images", "shards", "run", "best.yaml", "final"))
    note(f"Drawing fish, jellyfish and starfish into {images}. {DEMO_NOTICE}")
    generate(Path(images), train=160, val=40)

    aro = context.find_root().command
    for arguments in (
        ["data", "shard", images, shards],
        ["search", "--data", shards, "--out", run, *_SEARCH.split()],
        ["export", run, "-o", hyp],
        ["train", "--data", shards, "--hyp", hyp, "--epochs", "20", "--out", final],
        ["eval", f"{final}/best.pt", "--data", shards],
    ):
        note(f"\n$ aro {shlex.join(arguments)}")
        with aro.make_context("aro", arguments) as step:
            aro.invoke(step)
    result(f"\n{DEMO_NOTICE}")
