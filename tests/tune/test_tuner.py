from collections import Counter

import duckdb
import pandas as pd
import psutil
import pytest
import ray

from aro_cluster.driver import watchdog
from aro_cluster.driver.coordinator import trial_seed
from aro_cluster.driver.driver import Driver
from aro_cluster.results.conclusion import conclusion_of
from aro_cluster.run.replay import Run
from aro_cluster.tune.tuner import run_tuner
from aro_datasets.errors import AroError, StoreError
from support import SMALL_MODEL, TWO_AXES, ToyTrainer, aro, new_run, read_table, wait_for

pytestmark = pytest.mark.usefixtures("ray_cluster")


def search(run, trainer, on_step=lambda: None, **options):
    with Driver(run, **options) as driver:
        run_tuner(driver, trainer, on_step=on_step)
    return sorted(read_table(run.store.location), key=lambda row: row["trial"])


def test_tables_are_readable_throughout_and_workers_stay_warm(dataset, tmp_path):
    location, trainer, sizes = tmp_path / "run", ToyTrainer(tmp_path / "log"), set()

    def read_as_users_do():
        sizes.add(len(pd.read_parquet(location / "trials.parquet")))
        sizes.add(len(duckdb.read_parquet(str(location / "trials.parquet")).fetchall()))

    trials = search(new_run(dataset, location, budget=20), trainer, read_as_users_do, slots=2)
    assert len(sizes) > 2
    assert [(row["trial"], row["status"], row["epochs"]) for row in trials] == [
        (n, "complete", 3) for n in range(20)
    ]
    assert [row["fitness"] for row in trials] == pytest.approx([0.55 * row["hp.mosaic"] for row in trials])
    assert len(read_table(location, "epochs.parquet")) == len(trainer.trained()) == 60
    assert len({pid for _, _, pid, _ in trainer.trained()}) <= 2
    assert not list((location / "checkpoints").glob("*.bin"))


def test_trials_stop_early_in_warm_workers_and_the_winner_is_confirmed(dataset, tmp_path):
    location, trainer = tmp_path / "run", ToyTrainer(tmp_path / "log", noise=0.01)
    run = new_run(dataset, location, budget=20, epochs=12, space=TWO_AXES)
    trials = search(run, trainer, slots=2)
    assert any(row["status"] == "stopped" for row in trials)
    assert Counter(seed for seed, *_ in trainer.trained()) == {row["seed"]: row["epochs"] for row in trials}
    assert len({pid for _, _, pid, _ in trainer.trained()}) <= 4
    conclusion = conclusion_of(Run.open(str(location)))
    assert conclusion.outcome == "better"
    kept = {int(file.stem): int(file.read_text()) for file in (location / "checkpoints").iterdir()}
    assert kept == {trial: trials[trial]["seed"] for trial in (run.best.trial, conclusion.fresh_runs[0])}


def test_the_deadline_ends_a_search_whose_trial_is_still_running(dataset, tmp_path):
    run = new_run(dataset, tmp_path / "run", epochs=10_000, time="5s")
    assert search(run, ToyTrainer(tmp_path / "log", epoch_seconds=0.1), slots=1) == []
    assert (run.out_of_time, list(run.search.running)) == (True, [0])


def test_bad_trials_are_recorded_and_the_search_goes_on(dataset, tmp_path):
    faults = {
        trial_seed(0, trial): fault for trial, fault in enumerate([None, "raise", "nan", "exit", "exit once"])
    }
    trainer = ToyTrainer(tmp_path / "log", faults)
    trials = search(new_run(dataset, tmp_path / "run", budget=4), trainer, slots=1)
    assert [row["status"] for row in trials] == [
        "complete",
        "failed",
        "diverged",
        "failed",
        "complete",
        "complete",
    ]
    assert [row["fitness"] is None for row in trials] == [False, True, True, True, False, False]
    for row, cause in zip(trials[1:4], ["KeyError: 'no such layer'", "nan", "worker died 3 times"], strict=True):
        assert cause in row["cause"]
    assert "lack of memory. For the latter: Use fewer --slots" in trials[3]["cause"]
    assert [epoch for seed, epoch, _, _ in trainer.trained() if seed == trial_seed(0, 4)] == [1, 2, 2, 3]


def test_a_hung_trial_is_tried_again_and_then_recorded(dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(watchdog, "_LEAST_TIMES_AT_START", 2)  # The second try hangs before its first report.
    trainer = ToyTrainer(tmp_path / "log", {trial_seed(0, 1): "hang", trial_seed(0, 2): "hang once"})
    trials = search(new_run(dataset, tmp_path / "run", budget=3, hang_time="3s"), trainer, slots=2)
    assert [row["status"] for row in trials[:3]] == ["complete", "timed_out", "complete"]
    assert (trials[1]["fitness"], trials[1]["epochs"], "hung 2 times" in trials[1]["cause"]) == (None, 1, True)
    hung = {pid for seed, _, pid, _ in trainer.trained() if seed == trial_seed(0, 1)}
    wait_for(lambda: not any(map(psutil.pid_exists, hung)))


def test_when_the_first_trials_all_fail_it_stops_and_can_be_mended(dataset, tmp_path):
    location = tmp_path / "run"
    with pytest.raises(AroError, match=r"No trial has completed(.|\n)*trial 2 failed: KeyError: 'no such layer'"):
        search(new_run(dataset, location, budget=3), ToyTrainer(tmp_path / "log", {"all": "raise"}), slots=1)
    assert len(read_table(location)) == 3
    run = Run.open(str(location))
    search(run, ToyTrainer(tmp_path / "log"))
    assert (run.baseline.trial, len(run.complete)) == (3, 2)


def test_unreachable_storage_stops_the_search_and_leaves_the_trial_open(dataset, tmp_path):
    location = tmp_path / "run"
    with pytest.raises(AroError, match="the bucket is gone"):
        search(new_run(dataset, location, budget=1), ToyTrainer(tmp_path / "log", {"all": "unreachable"}))
    assert [row["status"] for row in search(Run.open(str(location)), ToyTrainer(tmp_path / "log"))] == ["complete"]


@pytest.mark.parametrize("record", [b'"type":"end"', b'"type":"pass"'])
def test_a_failed_journal_write_is_not_swallowed(dataset, tmp_path, monkeypatch, record):
    run = new_run(dataset, tmp_path / "run", budget=3, epochs=12)
    create = run.store.create

    def disk_full_at_first_result(key, data):
        if record in data:
            raise StoreError("No space left on device.")
        return create(key, data)

    monkeypatch.setattr(run.store, "create", disk_full_at_first_result)
    with pytest.raises(StoreError, match="No space"):
        search(run, ToyTrainer(tmp_path / "log"), slots=1)
    assert list(run.started) == [0]


def test_the_real_detector_on_a_cluster_joined_by_address(scenes, tmp_path):
    options = [*SMALL_MODEL, "--imgsz", 64, "--epochs", 1, "--budget", 2]
    options += ["--address", ray.get_runtime_context().gcs_address]
    assert "The cluster has room" in aro("search", "--data", scenes, "--out", tmp_path / "run", *options).stderr
    assert [row["status"] for row in read_table(tmp_path / "run")] == ["complete"] * 2
