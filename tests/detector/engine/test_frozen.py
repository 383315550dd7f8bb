"""Training over a frozen backbone, whose features a CPU keeps."""

import dataclasses
from collections import Counter

import pytest
import torch
from transformers import AutoModel

from aro_detector.config.settings import TrainSettings
from aro_detector.data import loading
from aro_detector.data.loading import TrainingData
from aro_detector.data.views import VIEWS_AT_ONCE, view_of
from aro_detector.engine import kept_features
from aro_detector.engine.pool import EnginePool
from aro_detector.engine.runtime import Runtime, configure_torch
from aro_detector.families.yolo.models.blocks import drop_channels
from aro_detector.families.yolo.models.detector import YoloDetector
from aro_detector.families.yolo.models.encoders import TokenEncoder
from aro_detector.inference.evaluation import score_split
from aro_detector.training import trainer as trainer_module
from aro_detector.training.starting_weights import starting_weights
from aro_detector.training.trainer import Trainer
from aro_detector.training.weights import Weights
from hub_models import saved
from trainings import CPU, outcome

TOKENS = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2, "image_size": 56, "patch_size": 14}
STAGES = {"depths": [1] * 4, "hidden_sizes": [8, 16, 24, 32]}


@pytest.fixture(scope="module")
def backbones(tmp_path_factory):
    folders = {kind: tmp_path_factory.mktemp(kind) for kind in ("dinov2", "resnet")}
    for (kind, folder), layers in zip(folders.items(), (TOKENS, STAGES), strict=True):
        saved(folder, AutoModel, kind, **layers)
    return folders


@pytest.fixture
def make(data, backbones, monkeypatch):
    def make(kind="dinov2", model="yolov5-n", freeze=True, epochs=4, data=data, runtime=CPU, **values):
        monkeypatch.setattr(trainer_module, "ENGINES", EnginePool())
        options = {"model": model, "backbone": str(backbones[kind]), "freeze": freeze, "recipe": "paper"}
        settings = TrainSettings(**options, epochs=epochs, imgsz=64, hyperparameters={"batch": 8} | values)
        return Trainer(data, settings, runtime, Weights.from_bytes(starting_weights(settings), "start"))

    return make


@pytest.mark.parametrize("reuse", [2, 3, 4, 5, 8])
def test_each_view_is_shown_about_so_often_and_few_are_needed_at_once(reuse):
    views = [view_of(epoch, reuse, 200) for epoch in range(200)]
    counts = Counter(view.number for view in views)
    settled = [counts[number] for number in range(VIEWS_AT_ONCE, 170 // reuse - VIEWS_AT_ONCE)]
    assert set(settled) == {reuse}
    assert {counts[view.number] for view in views[170:]} == {1}
    assert all(0 <= view.number - view.oldest < VIEWS_AT_ONCE and view.number >= 0 for view in views)
    assert [view.oldest for view in views] == sorted(view.oldest for view in views)


@pytest.mark.parametrize("reuse", [2, 5, 8])
@pytest.mark.parametrize("epochs", [1, 10, 12, 50])
def test_views_lie_in_the_schedule_where_their_epochs_do(reuse, epochs):
    progress = [view_of(epoch, reuse, epochs).progress for epoch in range(epochs)]
    assert sum(progress) / epochs == pytest.approx(0.5)
    assert 0 < min(progress) <= max(progress) < 1


@pytest.mark.parametrize("model", ["wbi-yolosf-n", "msff-lite-s"])
@pytest.mark.parametrize(("kind", "freeze"), [("dinov2", True), ("dinov2", False), ("resnet", True)])
def test_a_backbone_changes_unless_it_is_frozen(make, model, kind, freeze):
    training = make(kind, model, freeze, epochs=1)
    before = training.weights().tensors
    list(training.epochs())
    after = training.weights().tensors
    changed = {name.partition(".")[0] for name in before if not torch.equal(before[name], after[name])}
    assert changed >= {"neck", "head"}
    assert ("backbone" in changed) != freeze


def test_the_backbone_sees_each_view_and_each_validation_image_once(make, monkeypatch):
    seen, plain = [], TokenEncoder.forward
    training = make(epochs=6, reuse=3)
    monkeypatch.setattr(TokenEncoder, "forward", lambda self, x: seen.append(len(x)) or plain(self, x))
    list(training.epochs())
    assert sum(seen) == 3 * 16 + 8


@pytest.mark.parametrize("kind", ["dinov2", "resnet"])
def test_kept_features_are_those_of_the_samples_that_they_come_with(make, kind, monkeypatch):
    monkeypatch.setattr(loading, "_BLOCK_IMAGES", 12)
    batches, plain = [], YoloDetector.training_outputs

    def checked(model, images, drop_rate, seeds, features):
        torch.testing.assert_close(list(features), model.backbone(images), atol=1e-4, rtol=2**-7)
        batches.append(frozenset(seeds.tolist()))
        return plain(model, images, drop_rate, seeds, features)

    monkeypatch.setattr(YoloDetector, "training_outputs", checked)
    list(make(kind, epochs=2, reuse=2, batch=4, copy_paste=0.5).epochs())
    first, second = batches[:4], batches[4:]
    assert frozenset.union(*first) == frozenset.union(*second)
    assert set(first) != set(second)


def test_neither_a_resume_nor_a_lack_of_memory_changes_the_result(make, dataset, monkeypatch):
    whole = make(reuse=2)
    expected = outcome(whole)
    assert score_split(whole.weights(), dataset, "val") == pytest.approx(
        {name: expected[0][-1][name] for name in ("map50", "map50_95")}
    )
    first = make(reuse=2)
    next(first.epochs())
    resumed = make(reuse=2)
    resumed.restore(first.checkpoint(), "checkpoint")
    assert outcome(resumed) == expected
    monkeypatch.setattr(kept_features, "available_memory", lambda: 0)
    assert outcome(make(reuse=2)) == expected


@pytest.mark.parametrize(("gibibytes", "held"), [("1", 7), (str(2500 / 2**30), 6), ("0", 0)])
def test_trainings_together_keep_features_only_while_there_is_room(gibibytes, held, monkeypatch):
    caches = [kept_features.KeptFeatures() for _ in range(3)]

    def count():
        return sum(len(each._kept) for each in caches)

    monkeypatch.setenv("ARO_IMAGE_MEMORY", gibibytes)
    monkeypatch.setattr(kept_features, "total_memory", lambda: 10_000)
    monkeypatch.setattr(kept_features, "available_memory", lambda: 10_000 - 1000 * (count() + 1))
    for cache in caches:
        for key in range(5):
            assert cache.get(key, lambda key=key: [torch.full([250], float(key))])[0][0] == key
    assert count() == held


def test_dropped_channels_keep_the_mean_and_change_the_training(make):
    maps, seeds = [torch.ones(64, 300, 2, 2), torch.ones(64, 200, 1, 1)], torch.linspace(0, 0.99, 64)
    for each in drop_channels(maps, torch.tensor(0.2), seeds):
        assert each.unique().tolist() == [0, 1.25]
        assert each.mean().item() == pytest.approx(1, abs=0.02)
        assert not each[0].equal(each[1])
    assert outcome(make(epochs=1, feature_drop=0.3)) != outcome(make(epochs=1))


@pytest.mark.cuda
@pytest.mark.parametrize("freeze", [True, False], ids=["frozen-bf16", "trained-bf16"])
def test_a_transformer_can_be_captured(make, dataset, freeze):
    gpu = torch.device("cuda")
    eager, data = Runtime(gpu, configure_torch(gpu), "bf16"), TrainingData(dataset, 64, gpu)
    first, second = (
        outcome(make(freeze=freeze, epochs=2, data=data, runtime=runtime))
        for runtime in (eager, dataclasses.replace(eager, graphs=True))
    )
    assert first == second
