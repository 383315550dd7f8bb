"""aro search, aro submit, aro resume"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from aro_cluster.cli.options import EXISTING_FILE, Command, flags_of, run_argument
from aro_cluster.display.output import note, result
from aro_cluster.run.formatting import duration
from aro_cluster.run.spec import RunSpec
from aro_detector.config.settings import TrainOptions

if TYPE_CHECKING:
    from aro_cluster.api import Results

_RAY_JOB_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"
"""Ray sets it for a job's entrypoint."""
_detach_option = click.option("--detach", is_flag=True, help="Return once the cluster has passed its checks.")


def _search_options(command: Command) -> Command:
    for option in (
        flags_of(TrainOptions, RunSpec),  # Our own trainer's options include those of the others.
        click.option("--out", metavar="RUN", help="A folder or s3:// prefix for the run.  [required]"),
        click.option("--data", metavar="SRC", help="A dataset or shards. Only a function can do without."),
        click.argument("spec_file", metavar="[SPEC.yaml]", required=False, type=EXISTING_FILE),
    ):
        command = option(command)
    return command


@click.command()
@_search_options
@click.option("--address", help="Join this Ray cluster (auto, or HOST:PORT) instead of starting one.")
@click.option("--dry-run", is_flag=True, help="Print the effective spec, the plan and its time, and stop.")
def search(spec_file: Path | None, out: str | None, address: str | None, dry_run: bool, **flags: Any) -> None:
    """Search for the best detector, and leave it in RUN/best.pt. Repeating the command resumes it.

    The model, backbone, image size and epochs are searched unless you give them. Their defaults are what the
    result is compared with. Flags override SPEC.yaml.

    \b
    Example:
      aro search --data my-dataset --out runs/first --time 2h --max-latency 50
    """
    from aro_cluster import api
    from aro_datasets.text import to_yaml

    if not dry_run:
        _run(lambda: api.search(spec_file, out=_required(out), address=address, **flags))
        return
    estimate = api.estimate(spec_file, **flags)
    click.echo(to_yaml(estimate.spec, compact=True), nl=False)
    for line in estimate.plan:
        result(f"# {line}")
    result(
        f"# Estimated time: {duration(estimate.seconds)}, with {estimate.slots} at once and "
        f"{estimate.epoch_seconds:.1f} s an epoch, as timed on this machine's {estimate.device}."
    )
    note("Nothing was searched or stored.")


@click.command()
@_search_options
@click.option("--address", required=True, metavar="URL", help="Ray's dashboard, such as http://127.0.0.1:8265.")
@_detach_option
def submit(spec_file: Path | None, out: str | None, address: str, **flags: Any) -> None:
    """Send a search to a Ray cluster as a job, and follow its log.

    Local data is uploaded first. The search goes on if this command ends.

    \b
    Example:
      aro submit --address http://127.0.0.1:8265 --data my-dataset --out s3://bucket/runs/first --slots 8
    """
    from aro_cluster import api

    _run(
        lambda: api.search(
            spec_file, out=_required(out), address=address if "://" in address else f"http://{address}", **flags
        )
    )


@click.command()
@run_argument
@click.option("--budget", type=int, help="A larger total budget.")
@click.option("--time", help="A new total time, such as 12h.")
@click.option("--slots", type=int, help="Trials that run at once. By default, as before.")
@click.option("--graphs/--no-graphs", default=None, help="--no-graphs forces eager. By default, as before.")
@click.option("--address", help="Submit it to the dashboard at this URL, or join a cluster (auto, or HOST:PORT).")
@_detach_option
@click.option("--force", is_flag=True, help="Take the run over even though its last driver seems to be alive.")
def resume(location: str, **options: Any) -> None:
    """Go on with an interrupted search, or extend a finished one.

    \b
    Example:
      aro resume runs/first --budget 40
    """
    from aro_cluster import api

    _run(lambda: api.resume(location, **options))


def _required(out: str | None) -> str:
    if not out:
        raise click.UsageError("Missing option '--out'.")
    return out


def _run(to_its_end: Callable[[], "Results"]) -> None:
    from aro_cluster.display.status import status_lines
    from aro_cluster.driver.lease import StopRequested

    try:
        results = to_its_end()
    except StopRequested:
        # KubeRay would start a job again after any status but 0. In a shell, `aro search && ...` must not go on.
        if _RAY_JOB_VARIABLE in os.environ:
            return
        raise
    result("\n".join(status_lines(results.status())))
