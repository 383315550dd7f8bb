"""A GPU that torch cannot use, and kernels that are known to go wrong on one."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

from aro_datasets.errors import AroError, UnusableGpuError
from aro_datasets.host.machine import visible_gpus
from aro_detector.device import gpu
from aro_detector.device.gpu import Gpu
from aro_detector.device.lanes import Lane
from aro_detector.engine.detection import SplitDetector
from aro_detector.families.architecture import Architecture
from aro_detector.families.detector import build_model
from aro_detector.families.yolo.models.detector import YoloDetector
from aro_detector.inference.evaluation import evaluate
from aro_detector.inference.prediction import Predictor
from aro_detector.training.startup import start_runtime
from aro_detector.training.trainer import DivergedError
from trainings import outcome, trainer

without_cuda = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that cannot use a GPU")
T4 = Gpu("Tesla T4", (7, 5), 0, "535.104.05")


@pytest.fixture
def installed(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return lambda *gpus: monkeypatch.setattr(gpu, "installed_gpus", lambda: list(gpus))


@without_cuda
@pytest.mark.parametrize(
    ("gpus", "wheel", "advice"),
    [
        ([], "13.0", "/usr/local/nvidia/lib64, on LD_LIBRARY_PATH.$"),
        ([T4], "13.0", "Tesla T4, with driver 535.104.05. Install the wheel.*/whl/cu126$"),
        ([Gpu("V100", (7, 0), 0, "580.1")], "13.0", "Install the wheel.*/whl/cu126$"),
        ([Gpu("RTX 5090", (12, 0), 0, "580.1")], "12.6", "Install the wheel.*/whl/cu130$"),
        ([Gpu("RTX 5090", (12, 0), 0, "570.1")], "13.0", "Install driver 580 or later.*/whl/cu130$"),
        ([T4._replace(driver="470.1")], "13.0", "Install driver 525 or later.*/whl/cu126$"),
        ([T4._replace(driver="580.1")], None, "Install the wheel.*/whl/cu130$"),
        ([T4._replace(driver="580.1")], "13.0", "check with nvidia-smi"),
        ([T4._replace(driver="580.1")], "13.2", "check with nvidia-smi"),
        ([Gpu("K80", (3, 7), 0, "470.1")], "13.0", "No wheel"),
    ],
)
def test_an_unusable_gpu_is_refused_with_the_wheel_that_suits_it(installed, gpus, wheel, advice, monkeypatch):
    installed(*gpus)
    monkeypatch.setattr(torch.version, "cuda", wheel)
    with pytest.raises(UnusableGpuError, match=f"(?m)cannot use the GPU: .*{advice}"):
        start_runtime(needs_gpu=True)


@without_cuda
def test_beside_an_unusable_gpu_training_stops_and_prediction_says_so(installed, data, monkeypatch, caplog):
    installed(T4)
    with pytest.raises(UnusableGpuError, match=r"cu126\nCUDA_VISIBLE_DEVICES chooses other GPUs, or with -1"):
        start_runtime()
    assert Predictor(trainer(data).weights()).device.type == "cpu"
    assert "Using the CPU" in caplog.text
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    assert start_runtime().device.type == "cpu"


def test_a_full_gpu_is_not_an_unusable_one(monkeypatch):
    def full():
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(torch.cuda, "init", full)
    with pytest.raises(MemoryError):
        gpu.require_gpu.__wrapped__()


@pytest.mark.parametrize(
    ("value", "names"),
    [("", []), ("-1", []), ("NoDevFiles", []), ("2, 0", ["2", "0"]), ("GPU-8f,-1,3", ["GPU-8f"])],
)
def test_visible_gpus_are_read_as_cuda_reads_them(value, names, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)
    assert visible_gpus() == names
    assert ("This is GPU 2. " in str(gpu.unusable("It is full."))) == (names[:1] == ["2"])


@pytest.mark.parametrize(
    "architecture", [Architecture("msff-lite-s"), Architecture("yolov5-n", (), "timm/resnest14d")], ids=str
)
def test_no_padded_average_is_trained_channels_last(architecture, monkeypatch):
    layouts, plain = [], F.avg_pool2d

    def avg_pool2d(x, kernel, stride=None, padding=0, *rest):
        if padding:
            layouts.append(x.is_contiguous())
        return plain(x, kernel, stride, padding, *rest)

    monkeypatch.setattr(F, "avg_pool2d", avg_pool2d)
    build_model(architecture, 2)(torch.rand(2, 64, 64, 3).permute(0, 3, 1, 2))
    assert set(layouts) == {True}


def test_a_validation_that_overflows_fp16_is_done_in_fp32(data):
    model = trainer(data, model="yolov5-n").weights().for_inference(torch.device("cpu"))
    model.head.outputs[0].bias[0] = 1e5
    plain, half = (
        SplitDetector(lambda: model, {"nms_iou": 0.5}, data.val, Lane(), half=half) for half in (False, True)
    )
    assert half._detect()[..., 4].isnan().all()
    assert torch.equal(half(data.val), plain(data.val))


def test_outputs_that_are_not_finite_are_an_error_and_not_a_score_of_zero(data, dataset, monkeypatch):
    weights = trainer(data, model="yolov5-n").weights()
    tensors = weights.tensors | {"head.outputs.2.bias": weights.tensors["head.outputs.2.bias"] * torch.nan}
    with pytest.raises(AroError, match="outputs are not finite"):
        evaluate(dataclasses.replace(weights, tensors=tensors), dataset)
    plain = YoloDetector.forward
    monkeypatch.setattr(YoloDetector, "forward", lambda model, images: plain(model, images) * torch.inf)
    with pytest.raises(DivergedError, match="validation outputs of epoch 1"):
        outcome(trainer(data, model="yolov5-n"))
