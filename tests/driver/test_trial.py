import threading
import time

import pyarrow.parquet as pq
import pytest
from msgspec.structs import replace

from aro_cluster.driver.driver import Driver
from aro_cluster.driver.trial import run_trial
from aro_cluster.results.status import status_of
from aro_cluster.results.tables import Tables
from aro_cluster.run.checkpoints import checkpoint_key
from aro_cluster.run.heartbeat import TrialProgress
from aro_cluster.run.records import TrialEnded
from aro_cluster.trainers import Assignment
from aro_datasets.errors import AroError
from aro_datasets.storage.store import open_store
from aro_detector.config.settings import Fitness
from support import ToyTrainer, invoke, new_run, play

ASSIGNMENT = Assignment(trial=4, seed=1, values={"mosaic": 0.6}, epochs=3, fitness=Fitness(), threads=1)


def complete(trial, fitness=0.5):
    point = {"fitness": fitness, "map50": fitness, "map50_95": fitness, "seconds": 10.0}
    return TrialEnded(trial, "complete", [point] * 3, 0)


@pytest.mark.parametrize(("damaged", "epochs"), [(False, [1, 2, 3]), (True, [1, 1, 2, 3])])
def test_an_interrupted_trial_goes_on_from_a_sound_checkpoint(store, tmp_path, damaged, epochs):
    trainer = ToyTrainer(tmp_path / "log")
    next(run_trial(trainer, ASSIGNMENT, store))
    if damaged:
        store.write(checkpoint_key(4), store.read(checkpoint_key(4))[:-1] + b"2")
    first, *_, ended = run_trial(trainer, ASSIGNMENT, store)
    assert ("000004.bin is damaged" in getattr(first, "text", ""), ended.resumed) == (damaged, not damaged)
    assert [row[1] for row in trainer.trained()] == epochs
    assert [point["map50"] for point in ended.curve] == pytest.approx([0.2, 0.4, 0.6])
    assert ended.fitness == pytest.approx(0.1 * 0.6 + 0.9 * 0.3)


def test_a_run_of_failures_stops_a_search_that_began_well(dataset, tmp_path):
    coordinator = Driver(new_run(dataset, tmp_path)).coordinator
    coordinator.ended(complete(coordinator.next_trial().trial))
    for _ in range(9):
        coordinator.ended(TrialEnded(coordinator.next_trial().trial, "failed", [], 0, cause="no GPU"))
    with pytest.raises(AroError, match=r"last 10 trials all failed(.|\n)*no GPU"):
        coordinator.ended(TrialEnded(coordinator.next_trial().trial, "failed", [], 0, cause="no GPU"))


def test_a_trial_that_gets_further_between_deaths_is_never_given_up(dataset, tmp_path):
    coordinator = Driver(new_run(dataset, tmp_path, epochs=10)).coordinator
    for epoch in range(1, 8):
        assert coordinator.next_trial().trial == 0
        coordinator.progressed(TrialProgress(0, epoch))
        coordinator.worker_died(0, "node lost")
    assert not coordinator.run.ended


def test_status_gives_the_standing_and_the_time_left(dataset, tmp_path):
    driver = Driver(new_run(dataset, tmp_path, budget=7), slots=2)
    coordinator = driver.coordinator
    for fitness in (0.5, 0.7, 0.7):
        coordinator.ended(complete(coordinator.next_trial().trial, fitness))
    coordinator.progressed(TrialProgress(coordinator.next_trial().trial, 1, 10.0))
    status = status_of(coordinator.run, driver.progress.heartbeat())
    assert (status.state, status.defaults.trial, status.best.trial) == ("running", 0, 1)
    # One slot takes two more trials of 30 s; the other takes one after its 20 s.
    assert (status.spent, status.seconds_left) == (pytest.approx(10 / 3), 60)
    assert status_of(coordinator.run, None).state == "interrupted"


@pytest.mark.parametrize(("name", "rows"), [("trials.parquet", 1), ("epochs.parquet", 3)])
def test_a_reader_that_began_before_a_table_was_replaced_reads_the_old_rows(dataset, tmp_path, name, rows):
    coordinator = Driver(new_run(dataset, tmp_path)).coordinator
    first, second = coordinator.next_trial(), coordinator.next_trial()
    coordinator.ended(complete(second.trial, 0.25))
    Tables(coordinator.run).write()
    index = pq.read_metadata(tmp_path / name)
    coordinator.ended(complete(first.trial, 0.75))
    Tables(coordinator.run).write()
    table = pq.ParquetFile(tmp_path / name, metadata=index).read(["trial", "fitness"])
    assert table.to_pylist() == [{"trial": 1, "fitness": 0.25}] * rows


def test_a_slow_checkpoint_upload_does_not_hold_up_the_training(tmp_path):
    store, uploaded = open_store(str(tmp_path / "run")), threading.Event()
    store.write = lambda key, data: uploaded.wait(60)
    events = run_trial(ToyTrainer(tmp_path / "log"), ASSIGNMENT, store)
    assert [next(events).epochs for _ in range(3)] == [1, 2, 3]
    assert any(thread.name.startswith("aro-checkpoint") for thread in threading.enumerate())
    uploaded.set()
    assert next(events).status == "complete"


def test_out_of_memory_doubles_the_share_and_counts_only_on_a_whole_gpu(dataset, tmp_path):
    coordinator = Driver(new_run(dataset, tmp_path)).coordinator
    coordinator.per_gpu = 6
    coordinator.ended(complete(coordinator.next_trial().trial))
    places = []
    while 1 not in coordinator.run.ended:
        assert coordinator.next_trial().trial == 1
        places.append(coordinator.places(1))
        if len(places) > 1:
            assert coordinator.next_trial() is None
        coordinator.ended(TrialEnded(1, "failed", [], 0, cause="full", out_of_memory=True))
    assert places == [1, 2, 4, 6]
    assert coordinator.next_trial().trial == 2


def test_a_worker_whose_clock_is_ahead_uses_up_no_time(dataset, tmp_path):
    with Driver(new_run(dataset, tmp_path, time="1h")) as driver:
        coordinator = driver.coordinator
        coordinator.ended(replace(complete(coordinator.next_trial().trial), time=time.time() + 7200))
    assert coordinator.run.seconds_used() < 600


def test_a_trial_is_never_blamed_for_lost_nodes(dataset, tmp_path):
    coordinator = Driver(new_run(dataset, tmp_path)).coordinator
    for node in range(10):
        assert coordinator.next_trial().trial == 0
        coordinator.worker_died(0, "gone", node, lost=range(node))  # Ray learns of each loss late.
    assert not coordinator.run.ended


@pytest.mark.parametrize(("plateau", "trials"), [(5, 6), (0, 30)])
def test_a_search_on_a_plateau_goes_to_its_proof(dataset, tmp_path, plateau, trials):
    run = play(
        new_run(dataset, tmp_path / "run", budget=34, plateau=plateau), ToyTrainer(tmp_path / "log", slope=0)
    )
    assert (len(run.ranking), run.search.proof_runs, run.search.finished) == (trials, 4, True)
    assert len(play(run, ToyTrainer(tmp_path / "log", slope=0), budget=50).ranking) >= trials + 5


@pytest.mark.parametrize(
    ("curve", "warned"), [([0.5, 0.4, 0.3], True), ([0.5, 0.49, 0.48], False), ([0.1, 0.2, 0.3], False)]
)
def test_a_winner_that_peaks_early_is_pointed_out(dataset, tmp_path, curve, warned):
    coordinator = Driver(new_run(dataset, tmp_path)).coordinator
    points = [{"fitness": fitness, "seconds": 1.0} for fitness in curve]
    coordinator.ended(TrialEnded(coordinator.next_trial().trial, "complete", points, 0))
    assert ("peak early" in invoke("status", tmp_path).stdout) == warned
