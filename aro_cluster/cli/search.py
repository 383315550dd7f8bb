"""aro search, aro resume"""

import shlex
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from aro_cluster.cli.data import read_dataset
from aro_cluster.cli.options import EXISTING_FILE, address_option, data_option, flags_of, given
from aro_cluster.cli.output import note, progress_bar
from aro_cluster.cli.results import show_status
from aro_cluster.run.spec import RunSpec, load_spec

if TYPE_CHECKING:
    from aro_cluster.run.ownership import Ownership


@click.command()
@click.argument("spec_file", metavar="[SPEC.yaml]", required=False, type=EXISTING_FILE)
@data_option
@click.option("--out", required=True, metavar="RUN", help="A folder or s3:// prefix for the run.")
@flags_of(RunSpec)
@address_option
def search(spec_file: Path | None, data: str, out: str, address: str | None, **flags: Any) -> None:
    """Search for hyperparameters. Repeating the command resumes it.

    Flags override SPEC.yaml.

    \b
    Example:
      aro search --data my-dataset --out runs/first --imgsz 320 --epochs 30 --budget 20
    """
    began = time.time()
    from aro_cluster.run.creation import create_or_reopen, refuse_unworkable
    from aro_cluster.run.ownership import Ownership
    from aro_datasets.store import open_store

    spec = load_spec(spec_file, given(flags))
    refuse_unworkable(spec)
    store = open_store(out)
    dataset = read_dataset(data)
    with progress_bar("Sharding", dataset.summary.image_count) as advance:
        run, shards = create_or_reopen(spec, dataset, store, advance)
    _run_to_end(Ownership(run, began=began, slots=spec.slots, shards=shards), address)


@click.command()
@click.argument("location", metavar="RUN")
@click.option("--budget", type=int, help="A larger total budget.")
@click.option("--time", help="A new total time, such as 12h.")
@click.option("--slots", type=int, help="Trials that run at once. By default, as before.")
@address_option
@click.option("--force", is_flag=True, help="Take the run over even though its last driver seems to be alive.")
def resume(location: str, address: str | None, force: bool, **limits: Any) -> None:
    """Go on with an interrupted search, or extend a finished one.

    \b
    Example:
      aro resume runs/first --budget 40
    """
    from aro_cluster.run.ownership import Ownership
    from aro_cluster.run.state import Run

    spec, run = load_spec(None, given(limits)), Run.open(location)
    _run_to_end(
        Ownership(run, budget=limits["budget"], time_limit=spec.time_limit, slots=spec.slots, force=force), address
    )


def _run_to_end(ownership: "Ownership", address: str | None) -> None:
    run = ownership.run
    try:
        with ownership:
            if not run.over:
                _drive(ownership, address)
    except KeyboardInterrupt:
        note(f"Interrupted. Go on with: aro resume {shlex.quote(run.store.location)}")
        raise
    show_status(run)
    if not run.complete:
        raise click.ClickException(
            "The time is up, and no trial completed."
            if run.out_of_time
            else "The budget is spent and no trial completed. The causes are above."
        )


def _drive(ownership: "Ownership", address: str | None) -> None:
    from aro_cluster.cli.progress import live_progress
    from aro_cluster.objectives.detector import DetectorObjective
    from aro_cluster.run.creation import refuse_missing_extra
    from aro_cluster.tune.driver import drive

    run = ownership.run
    spec = run.spec
    refuse_missing_extra(run.strategy)
    note(
        f"{'Resuming' if run.started else 'Searching'}: {len(run.search.space)} hyperparameters of {spec.model}, "
        f"{spec.epochs} epochs at {spec.imgsz} px, by {run.strategy}."
    )
    objective = DetectorObjective(spec, run.store.location, run.shards_location, run.shards.manifest)
    with live_progress(ownership) as refresh:
        drive(ownership, objective, address, refresh)
