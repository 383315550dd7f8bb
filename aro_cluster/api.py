"""What the commands do, from Python. docs/python.md has examples."""

import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from aro_cluster import launching
from aro_cluster.display.data import read_dataset
from aro_cluster.display.output import note, progress_bar
from aro_cluster.driver import stopping
from aro_cluster.driver.creation import create_or_reopen, refuse_unworkable
from aro_cluster.driver.driver import Driver
from aro_cluster.results import export
from aro_cluster.results.status import Status, current_status
from aro_cluster.results.tables import Tables
from aro_cluster.run.journal import refuse_unsafe_store
from aro_cluster.run.records import RunCreated
from aro_cluster.run.replay import Run, first_record
from aro_cluster.run.spec import RunSpec
from aro_cluster.trainers.function import Trial
from aro_cluster.trainers.kinds import trainer_kind
from aro_cluster.trainers.specs import load_spec
from aro_cluster.trainers.user_code import name_of
from aro_datasets.errors import AroError
from aro_datasets.schema import Dataset, NoData, Splitting
from aro_datasets.storage.store import is_remote, open_store

if TYPE_CHECKING:
    from aro_cluster.estimate import Estimate
    from aro_cluster.tune.cluster.jobs_client import JobsClient

__all__ = ["AroError", "Results", "Trial", "estimate", "open_run", "resume", "search"]

Place = str | os.PathLike[str]


class Results:
    """A run as it stood when it was opened."""

    def __init__(self, run: Run) -> None:
        self._run, self.location = run, run.store.location

    def status(self) -> Status:
        return current_status(self._run)

    def trials(self) -> pa.Table:
        return Tables(self._run).trials()

    def epochs(self) -> pa.Table:
        return Tables(self._run).epochs()

    def hyperparameters(self, trial: int | None = None) -> dict[str, Any]:
        """Returns the recommended hyperparameters, or those of the named trial."""
        return export.exported_settings(self._run, trial)["hyperparameters"]

    def export(self, file: Place | None = None, format: str | None = None, trial: int | None = None) -> str:
        """Returns the text of `aro export`, and writes it to `file` if one is given."""
        return export.export(self._run, format, Path(file) if file else None, trial).text

    def report(self, file: Place) -> None:
        from aro_cluster.report import write_report

        write_report(self._run, Path(file))

    def stop(self) -> bool:
        """Stops the search. Returns False if it was not running."""
        return stopping.stop(Run.open(self.location))


def open_run(location: Place) -> Results:
    """Reads the run in a folder or under an s3:// prefix."""
    return Results(Run.open(os.fspath(location)))


def search(
    spec: Place | None = None,
    *,
    out: Place,
    data: Place | None = None,
    address: str | None = None,
    detach: bool = False,
    **settings: Any,
) -> Results:
    """Searches as `aro search` does, or as `aro submit` if the address is a dashboard's URL.

    `settings` are the spec's keys.
    """
    began, store = time.time(), open_store(os.fspath(out))
    loaded, client = _spec(spec, settings, first_record(store)), _jobs_client(address, detach)
    dataset = _dataset(data, loaded)
    refuse_unsafe_store(store)  # Before a long upload.
    with progress_bar("Sharding", dataset.summary.image_count) as advance:
        run, shards, code = create_or_reopen(loaded, dataset, store, advance, note)
    driver = Driver(
        run,
        began=None if client else began,
        slots=loaded.slots,
        shards=shards,
        code=code,
        address=address,
        graphs=None if loaded.options["graphs"] else False,
    )
    return _launch(driver, address, client, detach)


def resume(
    location: Place,
    *,
    budget: int | None = None,
    time: str | None = None,
    slots: int | None = None,
    graphs: bool | None = None,
    address: str | None = None,
    detach: bool = False,
    force: bool = False,
) -> Results:
    """Goes on with a search, or extends it, as `aro resume` does."""
    limits = {"budget": budget, "time": time, "slots": slots}
    spec = load_spec(None, {name: value for name, value in limits.items() if value is not None})
    client, run = _jobs_client(address, detach), Run.open(os.fspath(location))
    driver = Driver(
        run, budget=budget, time_limit=spec.time_limit, slots=slots, graphs=graphs, address=address, force=force
    )
    return _launch(driver, address, client, detach)


def estimate(spec: Place | None = None, *, data: Place | None = None, **settings: Any) -> "Estimate":
    """Estimates a search's time, as `aro search --dry-run` does."""
    from aro_cluster.estimate import estimate_of

    loaded = _spec(spec, settings)
    return estimate_of(loaded, _dataset(data, loaded))


def _spec(file: Place | None, settings: dict[str, Any], created: RunCreated | None = None) -> RunSpec:
    """`created` is the run that the command repeats, whose release decides what it leaves unsaid."""

    def plain(value: object) -> object:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        return name_of(value) if callable(value) else value

    given = {name.rstrip("_"): plain(value) for name, value in settings.items() if value not in (None, ())}
    former, staged = bool(created and created.predates_recipes), not created or bool(created.levers)
    spec = load_spec(Path(file) if file else None, given, former, staged)
    refuse_unworkable(spec)
    return spec


def _dataset(data: Place | None, spec: RunSpec) -> Dataset:
    if data is None and trainer_kind(spec).needs_data:
        raise AroError("Give the dataset, with --data.")
    return NoData() if data is None else read_dataset(os.fspath(data), Splitting(spec.group, spec.resplit))


def _jobs_client(address: str | None, detach: bool) -> "JobsClient | None":
    if address and is_remote(address):
        from aro_cluster.tune.cluster.jobs_client import JobsClient

        return JobsClient(address)
    if detach:
        raise AroError("Only a job can be detached. Give the URL of Ray's dashboard as --address.")
    return None


def _launch(driver: Driver, address: str | None, client: "JobsClient | None", detach: bool) -> Results:
    run = driver.run
    if client:
        launching.submit(driver, client, detach)
        run = Run.open(run.store.location)
    else:
        launching.run_here(driver, address)
    if run.over and not run.complete:
        spent = "The time is up" if run.out_of_time else "The budget is spent"
        raise AroError(f"{spent}, and no trial completed. `aro status` shows the causes.")
    return Results(run)
