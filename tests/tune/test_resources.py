import psutil
import pytest
import ray

from aro_cluster.run.coordinator import trial_seed
from aro_cluster.run.ownership import Ownership
from aro_cluster.tune.driver import drive
from aro_cluster.tune.resources import Share, divide
from support import TWO_AXES, ToyObjective, aro, new_run, read_table, wait_for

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
    objective = ToyObjective(tmp_path / "log", {"all": "wait for a second worker"})
    with Ownership(new_run(dataset, tmp_path / "run", budget=4)) as ownership:
        drive(ownership, objective)
    assert {gpus for *_, gpus in objective.trained()} == {"0", "1"}


def test_a_larger_share_never_overfills_a_gpu():
    assert [Share(3, 2, 3).request(places)["GPU"] for places in (1, 2, 3)] == [0.3333, 0.6666, 1]


def test_trials_packed_on_a_gpu_share_one_process(ray_cluster, dataset, tmp_path):
    objective = ToyObjective(tmp_path / "log", {"all": "wait for two neighbours"}, packs=2)
    with Ownership(new_run(dataset, tmp_path / "run", budget=12)) as ownership:
        drive(ownership, objective)
    assert (ownership.slots, len(ownership.run.complete)) == (4, 12)
    assert sorted(gpus for _, gpus in {row[2:] for row in objective.trained()}) == ["0", "1"]
    wait_for(lambda: not any(psutil.pid_exists(pid) for _, _, pid, _ in objective.trained()))


def test_a_stopped_trial_frees_its_place_on_the_gpu(ray_cluster, dataset, tmp_path):
    objective = ToyObjective(tmp_path / "log")
    with Ownership(new_run(dataset, tmp_path / "run", budget=16, epochs=12, space=TWO_AXES)) as ownership:
        drive(ownership, objective)
    ended = ownership.run.ended.values()
    assert any(trial.status == "stopped" for trial in ended)
    assert len((tmp_path / "log.closed").read_text()) == len(ended)


def test_a_packed_trial_gets_more_room_before_it_counts_as_failed(ray_cluster, dataset, tmp_path):
    kinds = [None, "out of memory twice", "out of memory", "raise", "exit once"]
    objective = ToyObjective(tmp_path / "log", {trial_seed(0, trial): kind for trial, kind in enumerate(kinds)})
    with Ownership(new_run(dataset, tmp_path / "run", budget=5), slots=6) as ownership:
        drive(ownership, objective)
    trials = sorted(read_table(tmp_path / "run"), key=lambda row: row["trial"])
    assert [row["status"] for row in trials[:5]] == ["complete", "complete", "failed", "failed", "complete"]
    assert trials[2]["cause"] == "MemoryError: the GPU is full"
    assert {row["hp.batch"] for row in trials} == {16}


def test_a_trial_that_hangs_on_a_gpu_goes_on_in_a_new_process(ray_cluster, dataset, tmp_path):
    objective = ToyObjective(tmp_path / "log", {trial_seed(0, 0): "hang once"})
    with Ownership(new_run(dataset, tmp_path / "run", budget=1, hang_time="2s"), slots=1) as ownership:
        drive(ownership, objective)
    first, *_, last = (pid for _, _, pid, _ in objective.trained())
    assert (ownership.run.ended[0].status, first != last, psutil.pid_exists(first)) == ("complete", True, False)


def test_the_real_detector_on_a_cluster_joined_by_address(ray_cluster, scenes, tmp_path):
    jobs = len(ray._private.state.jobs())
    options = ["--imgsz", 64, "--epochs", 1, "--budget", 12, "--address", ray.get_runtime_context().gcs_address]
    aro("search", "--data", scenes, "--out", tmp_path / "run", *options)
    assert [row["status"] for row in read_table(tmp_path / "run")] == ["complete"] * 12
    assert len(ray._private.state.jobs()) == jobs + 1
