"""Runs a search's trials on Ray until its budget is spent."""

import logging
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from unittest import mock

import ray
from ray import tune

from aro_cluster.objectives import Objective
from aro_cluster.run.coordinator import Coordinator
from aro_cluster.run.ownership import Ownership
from aro_cluster.tune.resources import divide
from aro_cluster.tune.run_searcher import Reports, RunSearcher
from aro_cluster.tune.startup import ray_started
from aro_cluster.tune.trainable import trainable

_TUNE_SETTINGS = {
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    # The journal stands in for Tune's logs and snapshots.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",
    "RAY_AIR_NEW_OUTPUT": "0",
}


def drive(
    ownership: Ownership,
    objective: Objective,
    address: str | None = None,
    on_step: Callable[[], None] = lambda: None,
) -> None:
    """`on_step` is called several times a second, to show progress."""
    with ray_started(address), _quiet_tune(), tempfile.TemporaryDirectory() as scratch:
        share = divide([node["Resources"] for node in ray.nodes() if node["Alive"]], ownership.driver.slots)
        ownership.slots = share.slots
        coordinator = Coordinator(ownership)
        function = tune.with_parameters(trainable, objective=objective, run_location=ownership.run.store.location)
        tune.Tuner(
            tune.with_resources(function, {"cpu": share.cpus, "gpu": share.gpus}),
            tune_config=tune.TuneConfig(
                search_alg=RunSearcher(coordinator, share.threads),
                num_samples=-1,
                max_concurrent_trials=share.slots,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                name="aro", storage_path=scratch, verbose=0, callbacks=[Reports(coordinator, on_step)]
            ),
        ).fit()
    if not ownership.run.search.finished:
        raise KeyboardInterrupt  # Tune returns quietly on SIGUSR1.


@contextmanager
def _quiet_tune() -> Iterator[None]:
    """Tune would print a traceback for each failed trial, whose cause we record and show ourselves."""
    logger = logging.getLogger("ray.tune")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with mock.patch.dict(os.environ, _TUNE_SETTINGS):
            yield
    finally:
        logger.setLevel(level)
