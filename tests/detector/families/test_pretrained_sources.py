"""Reading pretrained networks: names, revisions, folders, and configs that cannot be trusted."""

import hashlib
import json
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
import safetensors.torch
import timm
import torch
from timm.models._hub import save_for_hf
from transformers import AutoModel

from aro_datasets.errors import AroError
from aro_detector.families.architecture import Architecture
from aro_detector.families.pretrained.description import Description
from aro_detector.families.pretrained.names import spelled
from aro_detector.families.pretrained.reading import read_checkpoint
from aro_detector.families.pretrained.transformers_networks import config_of
from aro_detector.families.yolo.models.pretrained import download_encoder, load_encoder
from hub_models import saved
from support import free_port

VIT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
NAME, FIRST, SECOND = "hf/Some-One/Tiny", "a" * 40, "b" * 40


class Hub(BaseHTTPRequestHandler):
    """Serves `server.commits`, of which the last is the main branch."""

    def do_HEAD(self):
        self.server.requests.append(self.path)
        repository, _, rest = self.path[1:].partition("/resolve/")
        revision, _, file = rest.partition("/")
        commit = list(self.server.commits)[-1] if revision == "main" else revision
        content = self.server.commits.get(commit, {}).get(file)
        fault = "EntryNotFound" if commit in self.server.commits else "RevisionNotFound"
        if f"hf/{repository}" != NAME:
            content, fault = None, "RepoNotFound"
        self.send_response(200 if content else 404)
        self.send_header("X-Repo-Commit", commit)
        self.send_header(*("ETag", hashlib.sha256(content).hexdigest()) if content else ("X-Error-Code", fault))
        self.send_header("Content-Length", str(len(content or b"")))
        self.end_headers()
        return content or b""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


def point_at(patch, port, cache):
    address, constants = f"http://127.0.0.1:{port}", huggingface_hub.constants
    patch.setattr(constants, "ENDPOINT", address)
    patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}")
    patch.setattr(constants, "HF_HUB_OFFLINE", False)
    patch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10)
    patch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    patch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    patch.setattr(constants, "HF_HUB_CACHE", str(cache))


def commit_of(value):
    weights = safetensors.torch.save({"value": torch.tensor(value)})
    return {"config.json": b'{"model_type": "vit"}', "model.safetensors": weights}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.commits, server.requests = {FIRST: commit_of(1)}, []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        point_at(monkeypatch, server.server_port, tmp_path / "cache")
        yield server
        server.shutdown()


@pytest.fixture
def no_sockets(monkeypatch):
    """Fails the test at any try to reach a host. It is no `Exception`, so that no library can catch it."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *address, **_: pytest.fail(f"It looked up {address}"))
    monkeypatch.setattr(socket.socket, "connect", lambda _, address: pytest.fail(f"It called {address}"))


def revision_and_value(*arguments):
    checkpoint = read_checkpoint(*arguments)
    return checkpoint.revision, checkpoint.tensors["value"].item()


def test_a_download_happens_once_and_a_revision_outlasts_the_main_branch(hub, monkeypatch, tmp_path, capsys):
    assert revision_and_value(NAME) == (FIRST, 1)
    hub.commits[SECOND] = commit_of(2)
    hub.requests.clear()
    assert (revision_and_value(NAME), hub.requests) == ((FIRST, 1), [])
    point_at(monkeypatch, hub.server_port, tmp_path / "another cache")
    assert revision_and_value(NAME) == (SECOND, 2)
    assert revision_and_value(NAME, FIRST) == revision_and_value(f"{NAME}@{FIRST}") == (FIRST, 1)
    assert not capsys.readouterr().out


def test_what_the_hub_lacks_is_named_and_no_pickle_is_fetched(hub):
    hub.commits[FIRST]["pytorch_model.bin"] = hub.commits[FIRST].pop("model.safetensors")
    for name, words in {NAME: "Other formats", f"{NAME}@v9": "no revision 'v9'", "hf/a/b": "no open"}.items():
        with pytest.raises(AroError, match=words):
            read_checkpoint(name)
    assert not any(path.endswith(".bin") for path in hub.requests)


@pytest.mark.parametrize("name", [NAME, "timm/resnet18.a1_in1k"])
def test_without_the_hub_the_message_says_how_to_bring_a_folder(name, monkeypatch, tmp_path):
    point_at(monkeypatch, free_port(), tmp_path)
    with pytest.raises(AroError, match=rf"(?s)hf download {name.removeprefix('hf/')} .*--backbone none"):
        read_checkpoint(name)


def test_a_folder_may_be_sharded_and_must_not_change_during_a_training(tmp_path):
    network = saved(tmp_path / "whole", AutoModel, "vit", **VIT)
    network.save_pretrained(tmp_path / "shards", max_shard_size=8000)
    whole, shards = (read_checkpoint(str(tmp_path / name)) for name in ("whole", "shards"))
    torch.testing.assert_close(whole.tensors, shards.tensors)
    read_checkpoint(str(tmp_path / "whole"), whole.revision)
    (tmp_path / "whole/preprocessor_config.json").write_text('\ufeff{"do_normalize": false}', "utf-8")
    assert read_checkpoint(str(tmp_path / "whole")).description.deviation == (1, 1, 1)
    with pytest.raises(AroError, match="has changed"):
        read_checkpoint(str(tmp_path / "whole"), whole.revision)


@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_missing_or_damaged_tensors_are_refused(library, tmp_path):
    if library == "timm":
        save_for_hf(timm.create_model("test_resnet"), tmp_path, safe_serialization=True)
    else:
        saved(tmp_path, AutoModel, "vit", **VIT)
    file, architecture = tmp_path / "model.safetensors", Architecture("yolov5-n", backbone=str(tmp_path))
    tensors = safetensors.torch.load(file.read_bytes())
    del tensors[next(name for name in sorted(tensors) if tensors[name].dim() == 4)]
    for content, words in {safetensors.torch.save(tensors): "weights lack", b"version https": "damaged"}.items():
        file.write_bytes(content)
        with pytest.raises(AroError, match=words):
            download_encoder(architecture)


def built(library, config):
    origin = Description(library, config, (0, 0, 0), (1, 1, 1)).origin(FIRST)
    return load_encoder(Architecture("yolov5-n", backbone=NAME, origin=origin))


def test_entries_that_name_code_or_files_are_passed_over(no_sockets):
    code = {"attn_implementation": "some/kernel", "_attn_implementation": "a/b", "auto_map": {"AutoModel": "a.B"}}
    assert built("transformers", {"model_type": "vit", **VIT, **code}).body.config._attn_implementation == "sdpa"
    built("timm", {"architecture": "test_resnet", "model_args": {"pretrained": True, "checkpoint_path": "x"}})
    older = {"model_type": "detr", "backbone": "resnet18", "backbone_kwargs": {"out_indices": [4]}}
    assert config_of(older, ["detr"], "a detector").backbone_config.backbone == "resnet18"


def test_entries_that_need_another_repository_are_refused(no_sockets):
    for library, config in [("timm", {"architecture": "hf-hub:a/b"}), ("transformers", {"model_type": "edgetam"})]:
        with pytest.raises(AroError):
            built(library, config)
    for entries in (
        {"backbone": "a/b", "use_timm_backbone": False},
        {"backbone": "hf-hub:a/b"},
        {"backbone_config": {"model_type": "timm_backbone", "backbone": "hf-hub:a/b"}},
        {"backbone_config": {"model_type": "timm_wrapper"}},
    ):
        with pytest.raises(AroError):
            config_of({"model_type": "detr"} | entries, ["detr"], "a detector")


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("HF/Some-One/Tiny@V1", "hf/Some-One/Tiny@V1"),
        ("None", "none"),
        *((each, "./Mine") for each in ("Mine", "Mine/", "./Mine")),
        ("./hf/a/b", "./hf/a/b"),
        ("/Mine/", "/Mine"),
        ("~/Mine", "~/Mine"),
    ],
)
def test_names_have_one_spelling(typed, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "Mine").mkdir()
    assert spelled(typed, ("none",)) == expected


def test_a_model_from_scratch_imports_none_of_the_libraries():
    program = f"""
import sys
sys.modules.update(dict.fromkeys({json.dumps(["timm", "transformers", "huggingface_hub", "safetensors"])}))
import aro_cluster.cli, aro_detector.training.folder, aro_detector.training.doctor
from aro_detector.families.architecture import Architecture
from aro_detector.families.detector import build_model
build_model(Architecture("yolov5-n"), 1)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
