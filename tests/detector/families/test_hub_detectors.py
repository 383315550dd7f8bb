"""transformers' detectors in our engine: tiny random ones of each kind, and the real DETR where it is cached."""

import dataclasses
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import cv2
import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import transformers

from aro_datasets.dataset.shards import open_dataset
from aro_datasets.errors import AroError
from aro_datasets.images import GREY, decode, scaled
from aro_detector.config.hyperparameters import hyperparameters_of
from aro_detector.config.modes import Mode
from aro_detector.config.settings import TrainOptions, TrainSettings
from aro_detector.data.batch import Batch
from aro_detector.data.loading import TrainingData
from aro_detector.engine.runtime import Runtime, configure_torch, wished_mode
from aro_detector.families.architecture import Architecture
from aro_detector.families.detector import build_model
from aro_detector.families.hub.loading import KINDS
from aro_detector.families.hub.sampling import OrderedSampling
from aro_detector.inference.onnx_export import to_onnx
from aro_detector.inference.prediction import Predictor
from aro_detector.training.starting_weights import starting_weights
from aro_detector.training.trainer import DivergedError, Trainer
from aro_detector.training.weights import Weights
from hub_models import require_cached, saved_detector
from support import write_files
from trainings import CPU, outcome

DISTINCT = [kind for kind in KINDS if kind != "rt_detr_v2"]
UNCHANGED = dict.fromkeys(("scale", "translate", "fliplr", "hue", "saturation", "brightness"), 0.0)
IMAGES = torch.rand(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))
ON_A_GPU = [pytest.param(each, marks=pytest.mark.cuda, id=f"cuda-{each}") for each in ("bf16", "fp16", "fp32")]


def start_of(model):
    return Weights.from_bytes(starting_weights(TrainOptions(model=str(model))), "start")


@pytest.fixture(scope="module")
def starts(tmp_path_factory):
    """Gives a kind's starting weights. Its folder is gone by then, as on a worker."""

    @cache
    def start(kind):
        saved_detector(folder := tmp_path_factory.mktemp(kind), kind)
        weights = start_of(folder)
        shutil.rmtree(folder)
        return weights

    return start


def trainer(data, start, runtime=CPU, epochs=1, seed=0, freeze=False, **values):
    values = {"batch": 8, "lr": 2e-3, "backbone_lr": 1.0} | values
    if freeze:
        del values["backbone_lr"]
    options = {"epochs": epochs, "imgsz": data.imgsz, "seed": seed, "freeze": freeze, "hyperparameters": values}
    return Trainer(data, TrainSettings(model=start.architecture.model, **options), runtime, start)


def runtime_of(precision):
    if precision == "cpu":
        return CPU
    if precision == "bf16" and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this GPU has no bf16")
    return Runtime(gpu := torch.device("cuda"), configure_torch(gpu), precision)


@pytest.fixture(scope="module")
def two_images(tmp_path_factory):
    """A dataset of two wide images, each with a red and a blue block, which is its own validation split."""
    files = {"data.yaml": "train: images\nval: images\nnames: [red, blue]"}
    for number, blocks in enumerate([[(4, 8, 40, 44), (52, 20, 92, 60)], [(48, 4, 88, 36), (8, 24, 40, 60)]]):
        image, rows = np.full((64, 96, 3), GREY, np.uint8), []
        for label, (left, top, right, bottom) in enumerate(blocks):
            image[top:bottom, left:right] = [(0, 0, 255), (255, 0, 0)][label]
            box = np.array([(left + right) / 2, (top + bottom) / 2, right - left, bottom - top]) / [96, 64, 96, 64]
            rows.append(" ".join(map(str, [label, *box])))
        files[f"images/{number}.png"] = cv2.imencode(".png", image)[1].tobytes()
        files[f"labels/{number}.txt"] = "\n".join(rows)
    return open_dataset(str(write_files(tmp_path_factory.mktemp("two"), files)))


@pytest.fixture(scope="module")
def overfitted(starts, two_images):
    """Gives a kind's finished training on the two images."""

    @cache
    def training(kind, where):
        runtime, epochs = runtime_of(where), {"detr": 120, "rf_detr": 70}.get(kind, 50)
        values = {"batch": 2, "optimizer": "muon", "lr": 0.025, "momentum": 0.7} | UNCHANGED
        done = trainer(TrainingData(two_images, 96, runtime.device), starts(kind), runtime, epochs, **values)
        list(done.epochs())
        return done

    return training


@pytest.mark.parametrize("where", ["cpu", ON_A_GPU[0]])
@pytest.mark.parametrize("kind", DISTINCT)
def test_it_learns_two_images_by_heart(overfitted, kind, where):
    training = overfitted(kind, where)
    assert training.spec.shape == "rectangle"
    assert training.curve[-1]["map50"] > 0.8


@pytest.mark.parametrize(
    "kind", [kind if kind == "detr" else pytest.param(kind, marks=pytest.mark.slow) for kind in KINDS]
)
def test_its_onnx_model_finds_what_prediction_does(overfitted, kind, dataset):
    weights = Weights.from_bytes(overfitted(kind, "cpu").weights().to_bytes(), "weights")
    session = onnxruntime.InferenceSession(to_onnx(weights, 96), providers=["CPUExecutionProvider"])
    sample = next(iter(dataset.samples("val")))
    image = scaled(decode(sample.image, sample.name)[:64, :64], 96)
    (boxes,), (scores,) = session.run(None, {"images": image.transpose(2, 0, 1)[None] / np.float32(255)})
    best = Predictor(weights, confidence=1e-30).predict(image)[0]
    place, label = np.unravel_index(scores.argmax(), scores.shape)
    low, high = ((boxes[place, :2] + side * boxes[place, 2:] / 2).clip(0, 96) for side in (-1, 1))
    np.testing.assert_allclose([*low, *(high - low), scores.max(), label], best, atol=0.01)


@pytest.mark.parametrize("where", ["cpu", *ON_A_GPU])
@pytest.mark.parametrize("kind", KINDS)
def test_it_resumes_exactly_beside_another_training(starts, dataset, kind, where):
    runtime = runtime_of(where)
    data = TrainingData(dataset, 64, runtime.device)
    whole, first, second, other = (
        trainer(data, starts(kind), runtime, 2, seed, mosaic=0.5) for seed in (0, 0, 0, 1)
    )
    generator = torch.get_rng_state()
    expected = outcome(whole)
    next(first.epochs())
    second.restore(first.checkpoint(), "checkpoint")
    with ThreadPoolExecutor(2) as pool:
        resumed, different = pool.map(outcome, (second, other))
    assert resumed == expected != different
    assert torch.get_rng_state().equal(generator)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_ordered_sampling_has_the_gradient_of_torchs_own(device):
    generator = torch.Generator().manual_seed(0)
    shapes = (2, 3, 4, 6), (2, 50, 4, 2), (2, 3, 50, 4)
    maps, grid, above = (torch.randn(each, generator=generator).to(device).requires_grad_() for each in shapes)
    ours = torch.autograd.grad(OrderedSampling.apply(maps, grid), (maps, grid), above)
    theirs = torch.autograd.grad(F.grid_sample(maps, grid, align_corners=False), (maps, grid), above)
    torch.testing.assert_close(ours, theirs)


def with_head_of(network, start):
    """Our detector from its start, with the class layers that a start leaves out."""
    model = build_model(start.architecture, network.config.num_labels)
    start.start(model, ["any"])
    theirs = network.state_dict()
    new = filter(model.is_dataset_specific, model.state_dict())
    model.load_state_dict({name: theirs[name.removeprefix("network.")] for name in new}, strict=False)
    return model


@pytest.mark.parametrize("kind", KINDS)
def test_every_tensor_of_a_checkpoint_arrives(kind, tmp_path):
    # In real checkpoints each decoder layer has its own heads, where the library's random networks share one.
    saved_detector(tmp_path, kind, tie_word_embeddings=False)
    config, file = json.loads((tmp_path / "config.json").read_text()), tmp_path / "model.safetensors"
    (tmp_path / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    tensors = safetensors.torch.load(file.read_bytes())
    safetensors.torch.save_file({name: each + torch.rand(each.shape) / 50 for name, each in tensors.items()}, file)
    network = transformers.AutoModelForObjectDetection.from_pretrained(tmp_path, attn_implementation="eager")
    model = with_head_of(network, start_of(tmp_path)).fused()
    expected = network((IMAGES - model.mean) / model.deviation)
    assert bool(model.mean.any()) == (kind in ("detr", "rf_detr"))
    expected = torch.cat([expected.pred_boxes * 64, expected.logits], -1)
    torch.testing.assert_close(model(IMAGES), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("kind", "queries"), [("d_fine", 170), ("rf_detr", 20)])
def test_an_image_with_fewer_places_than_queries_is_padded(kind, queries, tmp_path):
    saved_detector(tmp_path, kind, num_queries=queries)
    model = build_model(start_of(tmp_path).architecture, 2).fused()
    assert model(IMAGES[:, :, :32]).equal(model(F.pad(IMAGES[:, :, :32], (0, 32, 0, 64), value=GREY / 255)))


def batch_of(valid):
    boxes = torch.tensor([[20.0, 30, 10, 12], [40, 20, 16, 8]]).T
    return Batch(IMAGES, boxes, torch.tensor([0, 1]), torch.tensor([1, 1]), torch.tensor(valid), torch.rand(2))


@pytest.mark.parametrize("kind", KINDS)
def test_its_loss_is_fp32_under_autocast_and_takes_images_without_boxes(starts, kind):
    model = build_model(starts(kind).architecture, 2)
    loss = model.training_loss(None, (64, 64), dataclasses.replace(CPU, precision="bf16").autocast)
    seen = set()
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d) and ("backbone" in name or "bbox" in name):
            layer.register_forward_hook(lambda _, __, out, name=name: seen.add(("bbox" in name, out.dtype)))
    for valid in ([True, True], [False, False]):
        value = loss(batch_of(valid), {}, None)
        assert (value.dtype, bool(value.isfinite())) == (torch.float32, True)
    assert seen == {(False, torch.bfloat16), (True, torch.float32)}


def test_denoising_follows_the_batchs_seeds(starts):
    loss = build_model(starts("d_fine").architecture, 2).training_loss(None, (64, 64), CPU.autocast)
    batch = batch_of([True, True])
    first, again, other = (loss(each, {}, None) for each in (batch, batch, batch_of([True, True])))
    assert first == again != other


@pytest.mark.parametrize("kind", ["d_fine", "detr", "rf_detr"])
@pytest.mark.parametrize("freeze", [False, True])
def test_freezing_keeps_the_backbone_and_its_statistics_and_nothing_else(starts, data, kind, freeze):
    training = trainer(data, starts(kind), freeze=freeze)
    list(training.epochs())
    after, before = training.weights().tensors, starts(kind).tensors
    moved = [name for name in before if before[name].is_floating_point() and not after[name].equal(before[name])]
    assert any("backbone" in name and "projector" not in name for name in moved) != freeze
    assert any("projector" in name for name in moved) == (kind == "rf_detr")
    assert any("decoder" in name for name in moved)


def test_other_classes_get_new_class_layers_that_expect_few_objects(overfitted):
    weights = overfitted("d_fine", "cpu").weights()
    weights.start(model := build_model(weights.architecture, 2), ["crab", "eel"])
    for name, tensor in model.state_dict().items():
        if not model.is_dataset_specific(name):
            assert tensor.equal(weights.tensors[name])
        elif name.endswith("bias"):
            assert tensor.sigmoid().tolist() == pytest.approx([0.01, 0.01])


def test_a_diverged_training_says_so(starts, data):
    with pytest.raises(DivergedError, match="diverged"):
        list(trainer(data, starts("rt_detr"), lr=1e12, batch=4).epochs())


def test_it_has_its_own_defaults_and_is_never_captured():
    trained, frozen = (hyperparameters_of(Architecture("hf/a/b", frozen=each)) for each in (False, True))
    assert (trained["lr"].default < 1e-3, set(trained) - set(frozen)) == (True, {"backbone_lr"})
    assert not {"nms_iou", "box_gain"} & set(trained)
    assert Architecture("hf/a/b").checked == Architecture("yolov5-n") == Architecture("yolov5-n").checked
    options = TrainOptions(model="hf/a/b", precision="fp16", compile=True)
    assert wished_mode(torch.device("cuda"), options) == Mode("fp16")


def test_one_detectors_start_does_not_fit_another(starts):
    with pytest.raises(AroError, match="another model"):
        starts("detr").refuse_other(Architecture("hf/a/b"))


@pytest.mark.parametrize("precision", ON_A_GPU)
@pytest.mark.parametrize("kind", DISTINCT)
def test_a_gpu_gives_the_cpus_loss(starts, dataset, kind, precision):
    def loss(runtime):
        return outcome(trainer(TrainingData(dataset, 64, runtime.device), starts(kind), runtime, lr=1e-6))[0][0]

    assert loss(runtime_of(precision))["loss"] == pytest.approx(loss(CPU)["loss"], rel=0.05)


def test_the_real_detr_finds_what_its_library_does(real_data):
    name = require_cached("hf/facebook/detr-resnet-50")
    repository = {"pretrained_model_name_or_path": name.removeprefix("hf/"), "local_files_only": True}
    network = transformers.DetrForObjectDetection.from_pretrained(**repository)
    processor = transformers.DetrImageProcessor.from_pretrained(**repository, do_resize=False)
    start = start_of(name)
    classes = [str(label) for label in range(network.config.num_labels)]
    weights = dataclasses.replace(start, classes=classes, tensors=with_head_of(network, start).state_dict())
    sample = next(iter(open_dataset(str(real_data / "aquarium")).samples("val")))
    image = np.ascontiguousarray(scaled(decode(sample.image, sample.name), 320)[:192, :224])
    with torch.no_grad():
        outputs = network(**processor(image, return_tensors="pt"))
    (theirs,) = processor.post_process_object_detection(outputs, 0.05, [image.shape[:2]])
    corners = theirs["boxes"].numpy().clip(0, [224, 192, 224, 192])
    expected = np.column_stack(
        [corners[:, :2], corners[:, 2:] - corners[:, :2], theirs["scores"], theirs["labels"]]
    )
    assert len(expected)
    found = Predictor(weights, 224, 0.05).predict(image)
    np.testing.assert_allclose(found, expected[np.argsort(-expected[:, 4])], atol=0.01)
