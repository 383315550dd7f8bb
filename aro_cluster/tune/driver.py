"""Runs a search's trials on Ray until its budget or its time is spent."""

import logging
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from unittest import mock

import ray
from ray import tune

from aro_cluster.objectives import Objective
from aro_cluster.run.assignments import defaults_assignment
from aro_cluster.run.coordinator import Coordinator, OutOfTimeError
from aro_cluster.run.ownership import Ownership
from aro_cluster.tune.gpu_hosts import GpuHosts
from aro_cluster.tune.resources import divide
from aro_cluster.tune.run_searcher import Reports, RunScheduler, RunSearcher
from aro_cluster.tune.startup import ray_started
from aro_cluster.tune.trainable import trainable

_LEAST_ROUNDS = 3
"""Trials that run together cannot learn from each other, so packing leaves the search this many turns."""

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
    run = ownership.run
    with ray_started(address), _quiet_tune(), tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        share, hosts = divide(nodes, ownership.driver.slots), None
        if share.per_gpu:
            hosts = stack.enter_context(closing(GpuHosts(objective, run.store.location)))
            if not ownership.driver.slots:
                most = run.likely_trainings // (_LEAST_ROUNDS * share.devices)
                per_gpu = hosts.trials_at_once(defaults_assignment(run, share.threads, share.devices), most)
                share = divide(nodes, share.devices * per_gpu)
        ownership.slots = share.slots
        coordinator = Coordinator(ownership, share.per_gpu or 1)
        scheduler = RunScheduler(coordinator)
        stack.enter_context(suppress(OutOfTimeError))
        function = tune.with_parameters(
            trainable, objective=objective, run_location=run.store.location, hosts=hosts
        )
        tune.Tuner(
            tune.with_resources(
                function, lambda config: tune.PlacementGroupFactory([share.request(config.get("places", 1))])
            ),
            tune_config=tune.TuneConfig(
                search_alg=RunSearcher(coordinator, share),
                scheduler=scheduler,
                num_samples=-1,
                max_concurrent_trials=share.slots,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                name="aro", storage_path=scratch, verbose=0, callbacks=[Reports(coordinator, scheduler, on_step)]
            ),
        ).fit()
    if not run.over:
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
