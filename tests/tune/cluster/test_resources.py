import os
from contextlib import closing
from unittest import mock

import psutil
import pytest
import torch
from msgspec.structs import replace

from aro_cluster.driver import watchdog
from aro_cluster.driver.assignments import defaults_assignment
from aro_cluster.driver.coordinator import trial_seed
from aro_cluster.driver.driver import Driver
from aro_cluster.trainers.kinds import trainer_of
from aro_cluster.tune.cluster.resources import Share, divide
from aro_cluster.tune.gpu_hosts import GpuHosts, run_on_host
from aro_cluster.tune.tuner import run_tuner
from aro_datasets.errors import AroError
from support import TWO_AXES, ToyTrainer, new_run, read_table, wait_for

RESOURCES = '{"CPU": 2, "GPU": 2}'


@pytest.mark.parametrize(
    ("nodes", "slots", "share"),
    [
        ([{"CPU": 2}], None, Share(1, 2, 0)),
        ([{"CPU": 16}], None, Share(4, 4, 0)),
        ([{"CPU": 2}], 3, Share(3, 0.5, 0)),
        ([{}, {"CPU": 6}, {"CPU": 6}], 3, Share(3, 3, 0)),
        ([{"CPU": 64}, {"CPU": 8, "GPU": 1}, {"CPU": 16, "GPU": 4}], None, Share(5, 4, 1)),
        ([{"CPU": 8, "GPU": 1}], 3, Share(3, 2, 3)),
        ([{"CPU": 2, "GPU": 4}], None, Share(4, 0.5, 1)),
    ],
)
def test_every_slot_fits_on_some_node(nodes, slots, share):
    assert divide(nodes, slots) == share


def test_trials_get_a_gpu_whenever_there_is_one(ray_cluster, dataset, tmp_path):
    trainer = ToyTrainer(tmp_path / "log", {"all": "wait for a second worker"})
    with Driver(new_run(dataset, tmp_path / "run", budget=4)) as driver:
        run_tuner(driver, trainer)
    assert {gpus for *_, gpus in trainer.trained()} == {"0", "1"}


def test_a_larger_share_never_overfills_a_gpu():
    assert [Share(3, 2, 3).request(places)["GPU"] for places in (1, 2, 3)] == [0.3333, 0.6666, 1]


def test_trials_packed_on_a_gpu_share_one_process(ray_cluster, dataset, tmp_path):
    trainer = ToyTrainer(tmp_path / "log", {"all": "wait for two neighbours"}, packs=2)
    with Driver(new_run(dataset, tmp_path / "run", budget=12)) as driver:
        run_tuner(driver, trainer)
    assert (driver.progress.slots, len(driver.run.complete)) == (4, 12)
    assert sorted(gpus for _, gpus in {row[2:] for row in trainer.trained()}) == ["0", "1"]
    wait_for(lambda: not any(psutil.pid_exists(pid) for _, _, pid, _ in trainer.trained()))


def test_a_stopped_trial_frees_its_place_on_the_gpu(ray_cluster, dataset, tmp_path):
    trainer = ToyTrainer(tmp_path / "log")
    with Driver(new_run(dataset, tmp_path / "run", budget=16, epochs=12, space=TWO_AXES)) as driver:
        run_tuner(driver, trainer)
    ended = driver.run.ended.values()
    assert any(trial.status == "stopped" for trial in ended)
    assert len((tmp_path / "log.closed").read_text()) == len(ended)


def test_a_packed_trial_gets_more_room_before_it_counts_as_failed(ray_cluster, dataset, tmp_path):
    kinds = [None, "out of memory once", "out of memory", "raise", "exit once"]
    trainer = ToyTrainer(tmp_path / "log", {trial_seed(0, trial): kind for trial, kind in enumerate(kinds)})
    with Driver(new_run(dataset, tmp_path / "run", budget=5), slots=3) as driver:
        run_tuner(driver, trainer)
    trials = sorted(read_table(tmp_path / "run"), key=lambda row: row["trial"])
    assert [row["status"] for row in trials[:5]] == ["complete", "complete", "failed", "failed", "complete"]
    assert trials[2]["cause"] == "MemoryError: the GPU is full"
    assert {row["hp.batch"] for row in trials} == {16}


def test_a_trial_that_hangs_on_a_gpu_goes_on_in_a_new_process(ray_cluster, dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(watchdog, "_PACES", 1)  # Its slowest epoch includes the start of the GPU's host.
    trainer = ToyTrainer(tmp_path / "log", {trial_seed(0, 0): "hang once"})
    with Driver(new_run(dataset, tmp_path / "run", budget=1, hang_time="2s"), slots=1) as driver:
        run_tuner(driver, trainer)
    first, *_, last = (pid for _, _, pid, _ in trainer.trained())
    assert (driver.run.ended[0].status, first != last, psutil.pid_exists(first)) == ("complete", True, False)


@pytest.mark.skipif(torch.cuda.is_available(), reason="torch can use this machine's GPU")
@pytest.mark.parametrize("slots", [None, 1], ids=["found by the measurement", "found by a trial"])
def test_a_gpu_that_torch_cannot_use_stops_the_search_and_fails_no_trial(ray_cluster, dataset, tmp_path, slots):
    run = new_run(dataset, tmp_path / "run", imgsz=64)
    refused = pytest.raises(AroError, match=r"cannot use the GPU(.|\n)*aro resume")
    with refused, Driver(run, slots=slots) as driver:
        run_tuner(driver, trainer_of(run))
    assert (list(run.started), run.ended) == ([0] if slots else [], {})


def test_a_failed_measurement_is_logged_and_each_gpu_runs_one_trial(ray_cluster, dataset, tmp_path):
    with Driver(new_run(dataset, tmp_path / "run", budget=2)) as driver:
        run_tuner(driver, ToyTrainer(tmp_path / "log", {"packing": "capture failed"}))
    assert sum("RuntimeError: capture failed" in text for _, text in driver.log.lines) == 1
    assert (driver.progress.slots, len(driver.run.complete)) == (2, 2)


def test_a_host_lets_go_of_a_trial_that_has_moved_and_is_replaced_after_a_failure(ray_cluster, dataset, tmp_path):
    run, trainer = new_run(dataset, tmp_path / "run"), ToyTrainer(tmp_path / "log", {1: "raise"})
    left = []

    def relay(gpu, trial):
        with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=gpu):
            assignment = replace(defaults_assignment(run, 1, 1), trial=trial, seed=trial)
            left.append(events := run_on_host(hosts.name, assignment))
            return [next(events), *(events if trial else [])]

    with closing(GpuHosts(trainer, run.store.location)) as hosts:
        relay("0", 0)  # It asks for no more, as if it had died.
        relay("1", 0)
        wait_for((tmp_path / "log.closed").exists, 20)
        assert [relay("0", trial)[-1].status for trial in (1, 2)] == ["failed", "complete"]
    pids = {seed: pid for seed, _, pid, gpu in trainer.trained() if gpu == "0"}
    assert pids[0] == pids[1] != pids[2]
