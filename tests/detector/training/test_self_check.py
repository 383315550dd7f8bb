"""The choice of a mode, on a device that is told to fail, and real probes on the CPU with faults put into them."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
import torch.nn.functional as F

from aro_datasets.dataset.shards import open_dataset
from aro_datasets.errors import UnusableGpuError
from aro_datasets.synthetic import generate
from aro_detector.config.modes import Mode
from aro_detector.config.settings import TrainOptions
from aro_detector.data.loading import TrainingData
from aro_detector.engine import optimizer
from aro_detector.engine.pool import EnginePool
from aro_detector.engine.runtime import Runtime
from aro_detector.engine.step import Engine
from aro_detector.families.architecture import Architecture
from aro_detector.families.yolo.models.detector import YoloDetector
from aro_detector.training import startup
from aro_detector.training import trainer as trainer_module
from aro_detector.training.self_check import cache, checker, probes, process
from aro_detector.training.self_check.agreement import disagreement
from aro_detector.training.self_check.messages import Probe
from aro_detector.training.startup import start_runtime
from imitated_graphs import imitate
from support import PAPER, wait_for
from trainings import CPU, trainer

GPU, MODEL = torch.device("cuda"), Architecture("yolov5-n")
FASTEST = Mode("fp16", graphs=True, compiled=True)
CAUSES = {
    "crash": "its process died with status 139: misaligned address.",
    "error": "RuntimeError: operation not permitted when stream is capturing.",
    "hang": "it hung for 1 s.",
    "wrong": "it got the loss wrong by 2",
    "nan": "it gave no finite loss.",
}


class FaultyDevice:
    def __init__(self, log):
        self.log, self.facts = log, "T4, driver 580"
        self.log.touch()

    def command(self, faults):
        return [sys.executable, str(Path(__file__).with_name("faulty_device.py")), self.log, json.dumps(faults)]

    def probes(self):
        return [line.partition(" ")[2] for line in self.log.read_text().splitlines()]

    def processes(self):
        return {int(line.split()[0]) for line in self.log.read_text().splitlines()}


@pytest.fixture
def device(tmp_path, monkeypatch):
    device = FaultyDevice(tmp_path / "log")

    def fail(faults):
        def time_limit(probe):
            return 1 if faults.get("packed" if probe.packed else probe.mode.name) == "hang" else 60

        monkeypatch.setattr(process, "COMMAND", device.command(faults))
        monkeypatch.setattr(checker, "_time_limit", time_limit)

    monkeypatch.setenv("ARO_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_device_facts", lambda _: device.facts)
    monkeypatch.setattr(cache, "require_gpu", lambda: None)
    device.fail = fail
    fail({})
    yield device
    assert not any(map(psutil.pid_exists, device.processes()))


def test_a_sound_device_gets_the_fastest_mode_from_one_process(device):
    result = cache.check_device(GPU, MODEL, FASTEST)
    assert (result.mode.name, result.mode.precision, result.packs) == ("compiled with graphs", "fp16", True)
    assert device.probes() == ["reference", "eager", "graphs", "packed", "compiled with graphs", "packed"]
    assert len(device.processes()) == 1


@pytest.mark.parametrize("fault", CAUSES)
@pytest.mark.parametrize(
    ("failing", "chosen", "packs"),
    [
        ("compiled with graphs", "graphs", True),
        ("graphs", "eager", True),
        ("eager", "eager in fp32", True),
        ("packed", "compiled with graphs", False),
    ],
)
def test_a_fault_falls_back_one_mode_and_is_named(device, fault, failing, chosen, packs):
    device.fail({failing: fault})
    result = cache.check_device(GPU, MODEL, FASTEST)
    assert (result.mode.name, result.packs) == (chosen, packs)
    assert sum(CAUSES[fault] in reason for reason in result.reasons) == 1


@pytest.mark.parametrize("fault", CAUSES)
def test_a_device_that_fails_the_plainest_mode_trains_nothing(device, fault):
    device.fail({"eager": "wrong", "eager in fp32": fault})
    with pytest.raises(UnusableGpuError, match="does not train correctly") as refusal:
        cache.check_device(GPU, MODEL, FASTEST)
    assert f"So it did in fp32: {CAUSES[fault]}" in str(refusal.value)


@pytest.mark.parametrize(
    ("faults", "chosen"),
    [
        ({"graphs": "slightly wrong"}, "eager"),
        (dict.fromkeys(["eager", "graphs", "packed"], "slightly wrong"), "graphs"),
        (dict.fromkeys(["eager", "graphs", "packed"], "unrepeatable"), "graphs"),
        ({"eager": "unrepeatable", "graphs": "wrong"}, "eager"),
    ],
)
def test_graphs_must_repeat_eager_execution_as_closely_as_it_repeats_itself(device, faults, chosen):
    device.fail(faults)
    assert cache.check_device(GPU, MODEL, Mode("fp16", graphs=True)).mode.name == chosen


def test_a_fault_that_passes_costs_nothing_and_one_that_lasts_is_tried_again_after_a_day(device):
    wished = Mode("fp16", graphs=True)
    device.fail({"eager": "crash once"})
    assert cache.check_device(GPU, MODEL, wished).mode == wished
    for fault, next_day in (("crash", "graphs"), ("wrong", "eager")):
        device.fail({"graphs": fault})
        cache.check_device(GPU, MODEL, wished, anew=True)
        device.fail({})
        assert cache.check_device(GPU, MODEL, wished).mode.name == "eager"
        for file in (device.log.parent / "cache/checks").glob("*.json"):
            os.utime(file, (0, time.time() - 2 * 86_400))
        assert cache.check_device(GPU, MODEL, wished).mode.name == next_day


def test_a_new_result_on_plain_modes_also_holds_where_compiling_is_wished(device):
    plain = Mode("fp16", graphs=True)
    for faults, chosen in (
        ({"eager": "wrong"}, "eager in fp32"),
        ({}, FASTEST.name),
        ({"graphs": "nan"}, "eager"),
    ):
        device.fail(faults)
        cache.check_device(GPU, MODEL, plain, anew=True)
        assert cache.check_device(GPU, MODEL, FASTEST).mode.name == chosen


def test_a_search_goes_on_if_there_is_no_room_to_check_compiling(device):
    device.fail({"compiled with graphs": "full"})
    assert cache.check_device(GPU, MODEL, FASTEST).mode.name == "graphs"


def test_a_probe_on_the_device_does_not_get_the_lane_of_the_cpus_reference(data, dataset, monkeypatch):
    monkeypatch.setattr(trainer_module, "ENGINES", EnginePool())
    meta, lanes = torch.device("meta"), []
    for placed, runtime in ((data, CPU), (TrainingData(dataset, 64, meta), Runtime(meta, 1, "fp32"))):
        with trainer(placed, runtime, "yolov5-n").engine() as (_, lane):
            lanes.append(lane)
    assert lanes[0] is not lanes[1]
    with pytest.raises(AssertionError):
        lanes[0].captured(print)


def test_what_is_not_the_modes_fault_is_not_remembered(device):
    device.fail({"graphs": "full"})
    with pytest.raises(UnusableGpuError, match="no memory left"):
        cache.check_device(GPU, MODEL, FASTEST)
    device.fail({"reference": "error"})
    with pytest.raises(UnusableGpuError, match="could not train on the CPU"):
        cache.check_device(GPU, MODEL, FASTEST)
    device.fail({})
    assert cache.check_device(GPU, MODEL, FASTEST).mode == FASTEST


def test_a_result_is_kept_for_its_device_torch_model_and_precision(device, monkeypatch):
    def starts_a_process(model=MODEL, precision="fp16", **options):
        before = len(device.processes())
        cache.check_device(GPU, model, Mode(precision, graphs=True), **options)
        return len(device.processes()) > before

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: starts_a_process(), range(3)))
    assert (len(device.processes()), starts_a_process()) == (1, False)
    assert starts_a_process(precision="bf16")
    assert starts_a_process(Architecture("yolov5-n", ("siou",)))
    assert starts_a_process(anew=True)
    device.facts = "T4, driver 590"
    assert starts_a_process()
    monkeypatch.setattr(torch, "__version__", "9.9.9")
    assert starts_a_process()
    for file in (device.log.parent / "cache/checks").glob("*.json"):
        file.write_text('{"mode": {"prec')
    assert [starts_a_process(), starts_a_process()] == [True, False]


def test_a_change_anywhere_in_the_package_needs_a_new_check(monkeypatch):
    read = []
    monkeypatch.setattr(Path, "read_bytes", lambda file: read.append(file.parent.name) or b"")
    cache._our_code.__wrapped__()
    assert {"aro_detector", "config", "data", "device", "engine", "models", "self_check"} <= set(read)


@pytest.mark.parametrize(
    ("options", "faults", "expected"),
    [
        ({}, {}, ("graphs", "fp16")),
        ({"compile": True}, {}, ("compiled with graphs", "fp16")),
        ({"compile": True, "graphs": False}, {}, ("eager", "fp16")),
        ({"precision": "fp32"}, {}, ("graphs", "fp32")),
        ({}, {"eager": "nan"}, ("eager in fp32", "fp32")),
    ],
)
def test_a_training_on_a_t4_gets_the_checked_mode(device, options, faults, expected, monkeypatch):
    monkeypatch.setattr(startup, "training_device", lambda needs_gpu: GPU)
    monkeypatch.setattr(startup, "require_gpu", lambda: None)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: False)
    device.fail(faults)
    runtime = start_runtime(options=TrainOptions(**PAPER, **options))
    assert (runtime.mode, runtime.precision) == expected
    assert runtime.validates_in_fp16 == (expected[1] != "fp32")
    assert ("graphs" in device.probes()) == runtime.graphs


def test_the_process_ends_with_its_parent_even_in_a_hang(device):
    program = (
        "import sys; from aro_detector.training.self_check import checker, process;"
        "process.COMMAND = sys.argv[1:];"
        "checker.ModeChecker('cuda', None, process.ProbeProcess()).without_compiling(checker.Mode('fp16'))"
    )
    with subprocess.Popen([sys.executable, "-c", program, *device.command({"eager": "hang"})]) as parent:
        wait_for(lambda: "eager" in device.probes())
        parent.kill()
    wait_for(lambda: not any(map(psutil.pid_exists, device.processes())), 20)


@pytest.fixture(scope="module")
def prober(tmp_path_factory):
    generate(folder := tmp_path_factory.mktemp("probed"), train=16, val=8, size=128)
    return probes.Prober(open_dataset(str(folder)))


@pytest.fixture(scope="module")
def reference(prober):
    return prober.run(Probe("cpu", MODEL, Mode("fp32")))


@pytest.fixture
def probe(prober, reference, monkeypatch):
    """Returns what is wrong with a real probe on the CPU, in a new engine."""

    def run(mode, packed=False):
        monkeypatch.setattr(trainer_module, "ENGINES", EnginePool())
        return disagreement(prober.run(Probe("cpu", MODEL, mode, packed)), reference, exactly=mode.graphs)

    imitate(monkeypatch)
    return run


def test_sound_modes_agree(probe):
    assert probe(Mode("fp16")) is None
    assert probe(Mode("fp32", graphs=True)) is None
    assert probe(Mode("fp32", graphs=True), packed=True) is None


def test_a_graph_that_keeps_an_earlier_trials_value_is_found(probe, monkeypatch):
    plain = Engine.load

    def load(engine, state, values, images):
        engine.first = getattr(engine, "first", values)
        plain(engine, state, {**values, "box_gain": engine.first["box_gain"]}, images)

    monkeypatch.setattr(Engine, "load", load)
    assert "got the loss wrong" in probe(Mode("fp32", graphs=True))


def test_trials_that_share_memory_are_found(probe, monkeypatch):
    plain, shared = Engine.__init__, torch.zeros(())

    def init(engine, *arguments):
        plain(engine, *arguments)
        engine._loss_sum = shared

    monkeypatch.setattr(Engine, "__init__", init)
    assert "got the loss wrong" in probe(Mode("fp32", graphs=True), packed=True)


def test_a_kernel_whose_gradient_is_shifted_is_found(probe, monkeypatch):
    """As in pytorch#188344, the forward pass is right."""
    plain = F.interpolate

    def interpolate(*arguments, **options):
        result = plain(*arguments, **options)
        if result.requires_grad:
            result.register_hook(lambda gradient: gradient.roll((2, 2), (2, 3)))
        return result

    monkeypatch.setattr(F, "interpolate", interpolate)
    assert "got the gradient wrong" in probe(Mode("fp32"))


def test_one_layer_with_a_wrong_gradient_is_found(probe, monkeypatch):
    plain = Engine.__init__

    def init(engine, *arguments):
        plain(engine, *arguments)
        engine.model.head.outputs[1].weight.register_hook(torch.neg)

    monkeypatch.setattr(Engine, "__init__", init)
    assert "got the gradient in layer" in probe(Mode("fp32"))


def test_an_update_of_the_right_size_in_a_wrong_direction_is_found(probe, monkeypatch):
    plain = optimizer.orthogonalise
    monkeypatch.setattr(optimizer, "orthogonalise", lambda matrices: plain(torch.randn_like(matrices)))
    assert "got the update's direction wrong" in probe(Mode("fp32"))


def test_a_wrong_validation_is_found(probe, monkeypatch):
    plain = YoloDetector.forward
    monkeypatch.setattr(YoloDetector, "forward", lambda model, images: plain(model, images) * 1.05)
    assert "got the scores wrong" in probe(Mode("fp32"))


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["bf16", "fp16", "fp32"])
def test_this_gpu_passes_with_graphs_and_packing(precision):
    if precision == "bf16" and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this GPU has no bf16")
    result = cache.check_device(GPU, TrainOptions(**PAPER).architecture, wished := Mode(precision, graphs=True))
    assert (result.mode, result.packs) == (wished, True), result.reasons
