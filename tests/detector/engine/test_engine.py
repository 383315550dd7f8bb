"""Warm engines, graphs and packing. Most tests run on CUDA, and on a CPU with its graphs and lanes imitated."""

import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from aro_datasets.errors import AroError
from aro_detector.data import loading as data_module
from aro_detector.data.loading import TrainingData
from aro_detector.device import compilation
from aro_detector.device.lanes import Gate, Lane
from aro_detector.device.memory import as_memory_error
from aro_detector.engine import step as engine_module
from aro_detector.engine.pool import EnginePool
from aro_detector.engine.runtime import Runtime, configure_torch
from aro_detector.engine.step import Engine
from aro_detector.inference import evaluation
from aro_detector.training import packing
from aro_detector.training import trainer as trainer_module
from imitated_graphs import imitate
from support import wait_for
from trainings import CPU, outcome, trainer

TRIALS = [
    {"seed": 1},
    {"seed": 2, "optimizer": "sgd", "mosaic": 0.0, "degrees": 20.0, "nms_iou": 0.3},
    {"seed": 3, "optimizer": "adamw", "dropblock": 0.2},
    {"seed": 4, "lr": 0.01, "nms_iou": 0.8, "enhance": "underwater", "copy_paste": 0.7},
]


@pytest.fixture(autouse=True)
def cold(monkeypatch):
    """Returns the function that makes the next training start in a new engine."""

    def start_cold():
        engines = EnginePool()
        for module in (trainer_module, packing, evaluation):
            monkeypatch.setattr(module, "ENGINES", engines)
        return engines

    start_cold()
    return start_cold


@pytest.fixture(params=["cpu", *(pytest.param(each, marks=pytest.mark.cuda) for each in ("bf16", "fp16", "fp32"))])
def runtime(request, monkeypatch):
    """With graphs, whatever the self-check would choose."""
    if request.param == "cpu":
        imitate(monkeypatch)
        return dataclasses.replace(CPU, graphs=True)
    if request.param == "bf16" and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this GPU has no bf16")
    gpu = torch.device("cuda")
    return Runtime(gpu, configure_torch(gpu), request.param, graphs=True)


@pytest.fixture
def placed(dataset, runtime):
    return TrainingData(dataset, 64, runtime.device)


def batch_on(runtime):
    """A GPU takes more steps, because fp16 may skip the first ones."""
    return 4 if runtime.device.type == "cuda" else 8


def run(data, runtime, trial):
    return outcome(trainer(data, runtime, epochs=2, batch=batch_on(runtime), **trial))


def test_warm_graphs_equal_cold_eager_trainings(placed, runtime, cold, monkeypatch):
    """The trials before leave nothing behind, not even one that diverged or was dropped halfway."""
    with pytest.raises(FloatingPointError):
        run(placed, runtime, {"lr": 1e12, "weight_decay": 1e12})
    next(trainer(placed, runtime, epochs=5, batch=batch_on(runtime)).epochs())
    replayed = [run(placed, runtime, trial) for trial in TRIALS]
    monkeypatch.setattr(Lane, "captured", None)
    eager = dataclasses.replace(runtime, graphs=False)
    assert replayed == [cold() and run(placed, eager, trial) for trial in TRIALS]
    assert len({digest for _, digest in replayed}) == len(TRIALS)


@pytest.mark.parametrize("model", ["msff-lite-s", "msff-lite-g"])
def test_the_lite_models_can_be_captured(placed, runtime, model):
    replayed = outcome(trainer(placed, runtime, model, batch=8))
    assert replayed == outcome(trainer(placed, dataclasses.replace(runtime, graphs=False), model, batch=8))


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
    first, second = (outcome(trainer(each, runtime, "yolov5-n", 2)) for each in (streamed, resident))
    assert first == second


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
        outcome(trainer(data, batch=16, **trial))
    assert len(built) == 1


def test_running_out_of_memory_frees_the_engine(data, cold, monkeypatch):
    def step(engine):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    engines = cold()
    monkeypatch.setattr(Engine, "step", step)
    with pytest.raises(MemoryError, match="CUDA out of memory"):
        outcome(trainer(data))
    assert [entry.engine for entry in engines._idle] == [None]


def test_a_second_update_rule_that_does_not_fit_beside_the_first_gets_a_new_engine(data, cold, monkeypatch):
    alone, plain = outcome(trainer(data, optimizer="sgd")), Engine.prepare

    def prepare(engine, rule):
        if engine._steps:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        plain(engine, rule)

    cold()
    monkeypatch.setattr(Engine, "prepare", prepare)
    outcome(trainer(data))
    assert outcome(trainer(data, optimizer="sgd")) == alone


def test_images_that_no_longer_fit_are_streamed(dataset, monkeypatch):
    def full(source, count):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(data_module.ImageSource, "buffer", full)
    assert not TrainingData(dataset, 64, torch.device("meta")).train.resident


def test_scoring_the_test_split_takes_the_memory_of_idle_engines(data, dataset, cold, monkeypatch):
    engines, training, plain = cold(), trainer(data), evaluation.detect_split
    last = outcome(training)[0][-1]

    def detect_split(*arguments):
        if engines._idle[0].engine:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return plain(*arguments)

    monkeypatch.setattr(evaluation, "detect_split", detect_split)
    assert evaluation.score_split(training.weights(), dataset, "val")["map50"] == pytest.approx(last["map50"])


@pytest.mark.parametrize(("code", "raised"), [(2, MemoryError), (700, torch.AcceleratorError)])
def test_of_cudas_own_errors_only_a_failed_allocation_is_a_lack_of_memory(code, raised):
    error = torch.AcceleratorError("CUDA error")
    error.error_code = code
    with pytest.raises(raised), as_memory_error():
        raise error


def test_graphs_end_with_their_engine_even_if_something_still_holds_them(data, cold, monkeypatch):
    graphs = []
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: graphs.append(mock.Mock()) or graphs[-1])
    monkeypatch.setattr(torch.cuda, "graph", mock.MagicMock())
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
    engines = cold()
    with trainer(data, model="yolov5-n").engine() as (_, lane):
        lane._stream = mock.Mock()
        kept_by_a_traceback = lane.captured(lambda: 7)
    assert (kept_by_a_traceback(), graphs[0].reset.call_count) == (7, 0)
    engines.clear()
    assert graphs[0].reset.call_count == 1


def test_where_packing_failed_its_check_trials_take_turns(data, monkeypatch):
    imitate(monkeypatch)
    runtime, inside, most, plain = dataclasses.replace(CPU, packs=False), [], [], Engine.run_epoch

    def run_epoch(*arguments):
        inside.append(1)
        try:
            return plain(*arguments)
        finally:
            most.append(len(inside))
            inside.pop()

    monkeypatch.setattr(Engine, "run_epoch", run_epoch)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda seed: outcome(trainer(data, runtime, "yolov5-n", 3, seed, batch=16)), range(2)))
    assert most == [1] * 6
    assert packing.trials_at_once(trainer(data, runtime), 16) == 1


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
    with trainer(data, runtime, batch=8).engine() as (neighbour, _):
        neighbour.step()
        results = [run(data, runtime, trial) for trial in TRIALS]
    assert len(graphs) == 1
    assert results[-1] == run(data, CPU, TRIALS[-1])


@pytest.mark.parametrize(
    "where",
    [pytest.param("cuda", marks=pytest.mark.cuda, id="cuda-fp32"), pytest.param("cpu", marks=pytest.mark.slow)],
)
def test_compiled_kernels_give_the_eager_loss_and_repeat(dataset, where):
    device = torch.device(where)
    eager = Runtime(device, configure_torch(device), "fp32", graphs=where == "cuda")
    data, compiled = TrainingData(dataset, 64, device), dataclasses.replace(eager, compiled=True)
    values = {"model": "yolov5-n", "lr": 1e-6, "copy_paste": 0.5}
    trainers = [trainer(data, each, **values) for each in (eager, compiled, compiled)]
    slow, fast, again = map(outcome, trainers)
    assert [each.runtime.compiled for each in trainers] == [False, True, True]
    assert fast == again
    assert fast[0][0]["loss"] == pytest.approx(slow[0][0]["loss"], rel=0.02)


@pytest.mark.parametrize("part", ["forward", "backward"])
def test_when_the_compiler_fails_it_trains_without_and_says_so(dataset, part, monkeypatch):
    from torch._dynamo.backends.common import aot_autograd

    failures, data = [], TrainingData(dataset, 64, CPU.device)

    def fail(graph, inputs):
        failures.append(graph)
        raise torch._inductor.exc.InductorError(RuntimeError("Python.h: No such file"), None)

    backend = fail if part == "forward" else aot_autograd(fw_compiler=lambda graph, _: graph, bw_compiler=fail)
    # Only the last operation is compiled, because tracing the whole step takes many seconds.
    scaled = torch.compile(lambda loss: loss.sin() * 2, backend=backend)
    monkeypatch.setattr(engine_module, "compiled", lambda work: lambda: scaled(work()))
    first, second = (trainer(data, dataclasses.replace(CPU, compiled=True), "yolov5-n") for _ in range(2))
    try:
        assert outcome(first) == outcome(second) == outcome(trainer(data, CPU, "yolov5-n"))
    finally:
        torch._dynamo.reset()
    assert (second.runtime.mode, len(failures)) == ("eager in fp32", 1)
    assert "Python.h" in second.runtime.reasons[-1]


def test_compiling_is_left_for_long_gpu_runs(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    trial, gpu = 448 * 100 * 640**2, torch.device("cuda")
    assert [compilation.repays(gpu, 1, trials * trial) for trials in (1, 30)] == [False, True]
    assert not compilation.repays(CPU.device, 1, 1000 * trial)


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
    engines, built, plain = cold(), [], Engine.__init__
    monkeypatch.setattr(Engine, "__init__", lambda *arguments: built.append(plain(*arguments)))
    monkeypatch.setattr(packing, "free_memory", lambda device: 100 - 25 * len(built))
    monkeypatch.setattr(packing, "_WORTHWHILE_GAIN", 0)
    assert packing.trials_at_once(trainer(placed, runtime, "yolov5-n", batch=8), 16) == 2
    assert sum(entry.engine is not None for entry in engines._idle) == len(built) == 2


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
