"""Warm engines, graphs and packing. Most tests run on CUDA, and on a CPU with its graphs and lanes imitated."""

import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from aro_datasets.errors import AroError
from aro_detector import compilation, packing
from aro_detector import data as data_module
from aro_detector import trainer as trainer_module
from aro_detector.data import TrainingData
from aro_detector.engine import Engine
from aro_detector.lanes import Gate, Lane
from aro_detector.runtime import Runtime, start_runtime
from aro_detector.settings import TrainOptions
from aro_detector.workshop import Workshop
from support import wait_for
from trainings import CPU, outcome, trainer

TRIALS = [
    {"seed": 1},
    {"seed": 2, "optimizer": "sgd", "mosaic": 0.0, "degrees": 20.0, "nms_iou": 0.3},
    {"seed": 3, "optimizer": "adamw", "dropblock": 0.2},
    {"seed": 4, "lr": 0.01, "nms_iou": 0.8, "enhance": "underwater", "copy_paste": 0.7},
]


class Recording(TorchDispatchMode):
    """Like a CUDA graph, it replays operations on the same tensors, and runs none of the Python between them."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        # These would wait for a GPU, or copy from the host.
        assert function.__name__.split(".")[0] not in {"_local_scalar_dense", "nonzero", "lift_fresh"}
        result = function(*args, **kwargs or {})
        if not function.is_view:
            self.operations.append((function, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for function, args, kwargs, result in self.operations:
            for old, new in zip(tree_leaves(result), tree_leaves(function(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old is not new:
                    old.data.copy_(new)


def recorded(lane, work):
    with Recording() as recording:
        result = work()
    return lambda: recording.replay() or result


@pytest.fixture(autouse=True)
def cold(monkeypatch):
    """Returns the function that makes the next training start in a new engine."""

    def start_cold():
        workshop = Workshop()
        for module in (trainer_module, packing):
            monkeypatch.setattr(module, "WORKSHOP", workshop)
        return workshop

    start_cold()
    return start_cold


@pytest.fixture(params=["cpu", *(pytest.param(each, marks=pytest.mark.cuda) for each in ("auto", "fp16"))])
def runtime(request, monkeypatch):
    if request.param != "cpu":
        return start_runtime(options=TrainOptions(precision=request.param))
    plain = Lane.__init__

    def with_thread(lane, device=None):
        plain(lane, device)
        lane._thread = ThreadPoolExecutor(1)

    monkeypatch.setattr(Lane, "__init__", with_thread)
    monkeypatch.setattr(Lane, "captured", recorded)
    return CPU


@pytest.fixture
def placed(dataset, runtime):
    return TrainingData(dataset, 64, runtime.device)


def run(data, runtime, trial):
    return outcome(trainer(data, runtime, epochs=2, **trial))


def test_warm_graphs_equal_cold_eager_trainings(placed, runtime, cold, monkeypatch):
    """The trials before leave nothing behind, not even one that diverged or was dropped halfway."""
    with pytest.raises(FloatingPointError):
        run(placed, runtime, {"lr": 1e12, "weight_decay": 1e12})
    next(trainer(placed, runtime, epochs=5).epochs())
    replayed = [run(placed, runtime, trial) for trial in TRIALS]
    monkeypatch.setattr(Lane, "captured", lambda lane, work: work)
    assert replayed == [cold() and run(placed, runtime, trial) for trial in TRIALS]
    assert len({digest for _, digest in replayed}) == len(TRIALS)


@pytest.mark.parametrize("model", ["msff-lite-s", "msff-lite-g"])
def test_the_lite_models_can_be_captured(placed, runtime, model, cold, monkeypatch):
    replayed = outcome(trainer(placed, runtime, model, batch=8))
    monkeypatch.setattr(Lane, "captured", lambda lane, work: work)
    assert replayed == (cold() and outcome(trainer(placed, runtime, model, batch=8)))


def test_packed_equals_alone(placed, runtime):
    alone = [run(placed, runtime, trial) for trial in TRIALS]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda trial: run(placed, runtime, trial), TRIALS)) == alone


def test_streamed_equals_resident(dataset, runtime, monkeypatch):
    monkeypatch.setattr(data_module, "_BLOCK_IMAGES", 5)
    resident = TrainingData(dataset, 64, runtime.device)
    monkeypatch.setenv("ARO_IMAGE_MEMORY", "0")
    streamed = TrainingData(dataset, 64, runtime.device)
    assert (resident.train.resident, streamed.train.resident, streamed.val.resident) == (True, False, False)
    assert run(streamed, runtime, {}) == run(resident, runtime, {})


def test_a_checkpoint_holds_its_own_epoch_while_the_next_is_trained(placed, runtime):
    first, second = (trainer(placed, runtime, epochs=2) for _ in range(2))
    for _ in first.epochs():
        if len(first.curve) == 1:
            with first.engine() as (_, lane):
                lane.submit(lambda: None, alone=True).result()  # By now the second epoch is over.
            second.restore(first.checkpoint(), "checkpoint")
    assert outcome(second) == outcome(first)


def test_the_memory_setting_is_checked(dataset, monkeypatch):
    monkeypatch.setenv("ARO_IMAGE_MEMORY", "8GB")
    with pytest.raises(AroError, match="ARO_IMAGE_MEMORY must be a number of GiB"):
        TrainingData(dataset, 64, CPU.device)


def test_trials_of_a_search_share_one_engine(data, monkeypatch):
    built, plain = [], Engine.__init__
    monkeypatch.setattr(Engine, "__init__", lambda *arguments: built.append(plain(*arguments)))
    for trial in TRIALS:
        outcome(trainer(data, **trial))
    assert len(built) == 1


def test_running_out_of_memory_frees_the_engine(data, cold, monkeypatch):
    def step(engine):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    workshop = cold()
    monkeypatch.setattr(Engine, "step", step)
    with pytest.raises(MemoryError, match="CUDA out of memory"):
        outcome(trainer(data))
    assert [bench.engine for bench in workshop._idle] == [None]


@pytest.mark.parametrize(("model", "rule"), [("wbi-yolosf-n", "muon"), ("msff-lite-s", "sgd")])
def test_the_step_and_the_validation_run_without_values(dataset, model, rule):
    """Meta tensors have none, and do not mix with the CPU's."""
    meta = torch.device("meta")
    training = trainer(TrainingData(dataset, 64, meta), Runtime(meta, 1, "fp32"), model, optimizer=rule)
    with training.engine() as (engine, _):
        engine.step()
        assert engine.batch_loss().is_meta
        assert engine._detector._detect().shape == (8, 300, 6)


def test_one_compiled_graph_serves_all_hyperparameters_and_lanes(data, monkeypatch):
    graphs, plain = [], torch.compile

    def count(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(
        torch, "compile", lambda work, options, **rest: plain(work, backend=count, fullgraph=True, **rest)
    )
    runtime = dataclasses.replace(CPU, compiled=True)
    with trainer(data, runtime).engine() as (neighbour, _):
        neighbour.step()
        results = [run(data, runtime, trial) for trial in TRIALS]
    assert len(graphs) == 1
    assert results[-1] == run(data, CPU, TRIALS[-1])


@pytest.mark.parametrize(
    "where", [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("cuda", "slow")]
)
def test_compiled_kernels_give_the_eager_loss_and_repeat(dataset, where, monkeypatch):
    monkeypatch.setitem(compilation._DYNAMO, "suppress_errors", False)
    eager = start_runtime(options=TrainOptions(precision="fp32"))
    data, compiled = TrainingData(dataset, 64, eager.device), dataclasses.replace(eager, compiled=True)
    values = {"model": "yolov5-n", "lr": 1e-6, "copy_paste": 0.5}
    slow, fast, again = (outcome(trainer(data, each, **values)) for each in (eager, compiled, compiled))
    assert fast == again
    assert fast[0][0]["loss"] == pytest.approx(slow[0][0]["loss"], rel=0.02)


def test_without_a_working_compiler_it_trains_all_the_same(data, monkeypatch):
    def fail(graph, inputs):
        raise RuntimeError("Python.h: No such file or directory")

    plain = torch.compile
    monkeypatch.setattr(torch, "compile", lambda work, options, **rest: plain(work, backend=fail, **rest))
    try:
        compiled, eager = (
            outcome(trainer(data, each, "yolov5-n")) for each in (dataclasses.replace(CPU, compiled=True), CPU)
        )
    finally:
        torch._dynamo.reset()
    assert compiled == eager


def test_compiling_is_left_for_long_gpu_runs(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    trial, gpu = 448 * 100 * 640**2, torch.device("cuda")
    assert [compilation.repays(gpu, "n", trials * trial) for trials in (1, 30)] == [False, True]
    assert not compilation.repays(CPU.device, "n", 1000 * trial)


@pytest.mark.parametrize(
    ("rates", "most", "count"),
    [
        ({1: 10, 2: 19, 3: 25, 4: 26, 6: 40}, 16, 3),
        ({1: 10, 2: 10.2}, 16, 1),
        ({1: 10, 2: 20}, 16, 2),
        ({1: 10, 2: 20, 3: 30, 4: 40, 6: 60}, 5, 4),
        ({}, 16, 1),
    ],
)
def test_packing_stops_at_saturation_or_when_memory_ends(rates, most, count):
    assert packing.best_count(rates.get, most) == count


def test_packing_leaves_room_and_keeps_the_engines_that_it_chose(placed, runtime, cold, monkeypatch):
    workshop, built, plain = cold(), [], Engine.__init__
    monkeypatch.setattr(Engine, "__init__", lambda *arguments: built.append(plain(*arguments)))
    monkeypatch.setattr(packing, "free_memory", lambda device: 100 - 25 * len(built))
    monkeypatch.setattr(packing, "_WORTHWHILE_GAIN", 0)
    assert packing.trials_at_once(trainer(placed, runtime), 16) == 2
    assert sum(bench.engine is not None for bench in workshop._idle) == len(built) == 2


def test_a_capture_waits_for_running_work_and_goes_before_new_work():
    gate, order = Gate(), []

    def enter(way):
        with way():
            order.append(way.__name__)

    capture, later = (threading.Thread(target=enter, args=[way]) for way in (gate.alone, gate.together))
    with gate.together(), gate.together():
        capture.start()
        wait_for(gate._turnstile.locked)
        later.start()
        assert not order
    later.join()
    assert order == ["alone", "together"]
