import json
import re
import shlex

import numpy as np
import onnxruntime
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from aro_datasets.errors import AroError
from aro_detector.config.recipes import SEARCHED_NETWORKS
from aro_detector.config.settings import TrainOptions
from aro_detector.inference import speed, stand_in, target
from aro_detector.inference.flops import gflops
from aro_detector.inference.latency_file import Latencies
from aro_detector.inference.onnx_export import Decoding
from aro_detector.inference.speed import speeds
from aro_detector.inference.speed_curve import estimated_ms, next_to_time
from aro_detector.inference.stand_in import StandIn
from hub_models import require_cached, saved_detector, tiny_backbone
from support import invoke

SIZES = 96, 128, 160, 192, 256, 320, 384, 448, 512, 640, 768, 1024
SCRATCH, LITE = TrainOptions(backbone="none"), TrainOptions(model="yolov5-lite-s")
FILE = """\
aro_latency: 1
machine: A board
classes: 80
ms:
  --model yolov5-n --backbone none: {320: 10.0, 640: 40.0}
"""


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ARO_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("aro_detector.inference.speed.others_cpu_seconds", lambda: 0)


def assert_traced_as_torch_runs(network):
    size = 160
    images = torch.rand(1, 3, size, size)
    _, scores = onnxruntime.InferenceSession(network.graph(size)).run(None, {"images": images.numpy()})
    np.testing.assert_allclose(scores, Decoding(network.model, size)(images)[1], atol=1e-5)
    assert network.gflops(size) == pytest.approx(gflops(network.model, size, torch.device("cpu")))


def test_a_transformers_one_trace_and_three_counts_hold_at_another_size(tmp_path, monkeypatch):
    tiny_backbone(tmp_path, "dinov2")
    monkeypatch.setattr(stand_in, "_KNOWN_BACKBONES", {str(tmp_path)})
    assert_traced_as_torch_runs(StandIn.downloaded(TrainOptions(backbone=str(tmp_path)), 3))


@pytest.mark.slow
@pytest.mark.parametrize(("model", "backbone"), SEARCHED_NETWORKS)
def test_so_do_those_of_each_searched_network(model, backbone):
    options = TrainOptions(model=model, backbone=backbone)
    if backbone.startswith("hf/"):
        require_cached(backbone)
    assert_traced_as_torch_runs(StandIn.downloaded(options, 3) if "hf/" in backbone else StandIn(options, None, 3))


def test_a_hub_detectors_work_is_what_torch_counts(tmp_path):
    saved_detector(tmp_path, "rt_detr")
    network = StandIn.downloaded(TrainOptions(model=str(tmp_path)), 3)
    with FlopCounterMode(display=False) as counter:
        network.model(torch.zeros(1, 3, 96, 96))
    assert network.gflops(96) == pytest.approx(counter.get_total_flops() / 1e9)


@pytest.mark.parametrize("limit", [None, 0.5, 9, 30, 100, 333, 900, 5000, 1e6])
@pytest.mark.parametrize("power", [0.8, 1, 1.2])
def test_few_sizes_are_timed_and_none_is_on_the_wrong_side_of_the_limit(limit, power):
    def work(size):
        return (size / 100) ** 2

    truth, timed = {size: 3 + 5 * work(size) ** power for size in SIZES}, {}
    while size := next_to_time(SIZES, timed, work, limit):
        timed[size] = truth[size]
    assert len(timed) <= 7
    if limit:
        passed = [size for size in SIZES if estimated_ms(size, timed, work) <= limit]
        assert passed == [size for size in SIZES if truth[size] <= limit]
        assert all(ms < 2.5 * limit for size, ms in timed.items() if size > SIZES[0])


def test_doctor_writes_times_that_a_search_reads_and_the_cache_keeps(tmp_path, monkeypatch):
    monkeypatch.setattr(target, "SEARCHED_NETWORKS", [])
    monkeypatch.setattr(target, "_SIZES", (64, 128))
    monkeypatch.setattr(target.StandIn, "downloaded", lambda options, classes: StandIn(options, None, classes))
    monkeypatch.chdir(tmp_path)
    file = tmp_path / "my board.yaml"
    Latencies(speed.this_machine(), 20, {"earlier": {64: 1.0}}).write(file)
    with pytest.raises(AroError, match="has no times for `--model yolov5-lite-s") as refusal:
        speeds([(LITE, None)], [64], 20, file=file)
    written = json.loads(invoke(*shlex.split(str(refusal.value).partition("run: aro")[2]), "--json").stdout)
    assert list(written["ms"]) == ["earlier", LITE.architecture.flags]

    read = speeds([(LITE, None)], [64, 96, 128], 20, file=file)
    assert read.machine == written["machine"]
    assert read.by_network[0][128].ms == written["ms"][LITE.architecture.flags]["128"] > 0
    monkeypatch.delattr(stand_in, "build_model")
    (kept,) = speeds([(LITE, None)], [64, 96, 128], 20).by_network
    assert [each.ms for each in kept.values()] == pytest.approx([x.ms for x in read.by_network[0].values()], 1e-2)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\n")])
def test_a_files_times_are_scaled_by_the_work(tmp_path, encoding, newline):
    (file := tmp_path / "a.yaml").write_text(FILE, encoding, newline=newline)
    machine, (found,) = speeds([(SCRATCH, None)], [480, 640, 1280], 80, file=file)
    assert machine == "A board"
    assert found[640].gflops == pytest.approx(4.5, abs=0.05)  # As YOLOv5n is published.
    assert [each.ms for each in found.values()] == pytest.approx([22.5, 40, 160])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("aro_latency: 1", "aro_latency: 2", "format version 2"),
        ("aro_latency: 1", "", "has no `aro_latency`"),
        (
            "classes: 80",
            "classes: 2",
            "run: aro doctor --latency a.yaml --classes 3 --model yolov5-n",
        ),
        ("10.0", "-1", ">= 1e-06"),
        ("10.0", ".nan", ">= 1e-06"),
        ("10.0", "10,5", "Expected"),
        ("320:", "321:", "multiple of 32"),
        ("{320: 10.0, 640: 40.0}", "{}", "length >= 1"),
        ("40.0}", "4", "not valid YAML"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, old, new, message):
    (file := tmp_path / "a.yaml").write_text(FILE.replace(old, new))
    with pytest.raises(AroError, match=re.escape(message)):
        speeds([(SCRATCH, None)], [320], 3, file=file)


def test_doctor_leaves_another_file_alone(tmp_path):
    (file := tmp_path / "data.yaml").write_text("names: [fish]\n")
    assert "is not a file that `aro doctor --latency` wrote" in invoke("doctor", "--latency", file).stderr
    assert file.read_text() == "names: [fish]\n"


def test_times_from_a_busy_machine_are_not_kept(monkeypatch):
    times = iter([900.0, 9.0])
    monkeypatch.setattr(speed, "fastest_ms", lambda graph, size: next(times))
    monkeypatch.setattr(StandIn, "graph", lambda self, size: b"")
    clock = iter([0, 1000, 1000, 1000])
    monkeypatch.setattr(speed, "others_cpu_seconds", lambda: next(clock))
    assert [speeds([(SCRATCH, None)], [64], 3).by_network[0][64].ms for _ in range(3)] == pytest.approx(
        [900, 9, 9]
    )
