import sys
from contextlib import suppress

import pytest

from aro_cluster.driver.driver import Driver
from aro_cluster.tune.tuner import run_tuner
from support import ToyTrainer, new_run


def first_ending(run, trainer):
    def stop_at_the_first():
        if run.ended:
            raise KeyboardInterrupt

    with suppress(KeyboardInterrupt), Driver(run, slots=1) as driver:
        run_tuner(driver, trainer, on_step=stop_at_the_first)
    return run.ended[0], [text for _, text in driver.log.lines]


@pytest.mark.skipif(sys.platform != "linux", reason="Ray watches memory only on Linux")
def test_a_worker_that_ray_kills_for_memory_ends_only_its_trial(dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"CPU": 1, "GPU": 0}')
    monkeypatch.setenv("RAY_memory_usage_threshold", "0.0001")
    monkeypatch.setenv("RAY_memory_monitor_refresh_ms", "4000")
    trial, log = first_ending(new_run(dataset, tmp_path / "run"), ToyTrainer(tmp_path / "log", epoch_seconds=60))
    assert trial.status == "failed"
    for text in (trial.cause, log[0]):
        assert "its node ran out of memory. Use fewer --slots" in text
