"""The program of a submitted job. Until the packages are known to be there, it imports only what Ray needs."""

import json
import logging
import signal
import sys
from contextlib import suppress

from aro_datasets.errors import AroError, StoreError


def main(driver_id: str, needs_json: str) -> None:
    try:
        import ray
    except ImportError:
        raise AroError(
            f"`python` on the head is {sys.executable}, which has no Ray. Mend the head's PATH."
        ) from None
    from aro_cluster.tune.cluster import preflight

    needs = preflight.Needs(**json.loads(needs_json))
    ray.init("auto", logging_level=logging.ERROR, log_to_driver=False)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        from aro_cluster.launching import submitted_ownership

        ownership = submitted_ownership(needs.run, driver_id)
    except (ImportError, AroError) as error:
        if isinstance(error, ImportError | StoreError):  # The other nodes may lack more.
            reports = ray.get([preflight.inspect(node, needs) for node in ray.nodes() if node["Alive"]])
            if any(report.problems for report in reports):
                raise preflight.refusal(reports) from error
        raise AroError(str(error)) from error
    from aro_cluster.driver.ownership import StopRequested
    from aro_cluster.launching import run_here

    with suppress(StopRequested):
        run_here(ownership, "auto", needs)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except KeyboardInterrupt:
        sys.exit(130)
    except AroError as mistake:
        sys.exit(f"Error: {mistake}")
