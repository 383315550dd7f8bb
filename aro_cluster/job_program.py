"""The program that a submitted job runs on the cluster's head, where it becomes the run's driver.

Until the packages are known to be there, it imports only what Ray needs. `JobsClient` sends it.
"""

import json
import signal
import sys
from contextlib import suppress

from aro_datasets.errors import AroError, StoreError


def main(driver_id: str, needs_json: str) -> None:
    try:
        from aro_cluster.tune.cluster import preflight
    except ImportError:
        raise AroError(
            f"`python` on the head is {sys.executable}, which has no Ray. Mend the head's PATH."
        ) from None
    needs = preflight.Needs(**json.loads(needs_json))
    preflight.join_own_cluster()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        from aro_cluster.driver.driver import Driver
        from aro_cluster.driver.lease import StopRequested
        from aro_cluster.launching import run_here

        driver = Driver.as_submitted(needs.run, driver_id)
    except (ImportError, AroError) as error:
        if isinstance(error, ImportError | StoreError):  # The other nodes may lack more.
            preflight.refuse_bad_nodes(needs)
        raise AroError(str(error)) from error
    with suppress(StopRequested):
        run_here(driver, "auto", needs)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except KeyboardInterrupt:
        sys.exit(130)
    except AroError as mistake:
        sys.exit(f"Error: {mistake}")
