"""Names a file that was given as weights, and is another kind of model file. Nothing in it is unpickled."""

import hashlib
import io
import re
import zipfile

_OURS = "Give the best.pt or last.pt that `aro train` wrote."
_OLD_TORCH_START = b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"
_ONNX_START = re.compile(rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]")
"""Its IR version, and the tag of a later field of ModelProto."""
_DIGEST_BYTES = 32


def what_else(data: bytes, name: str) -> str | None:
    """What the file is, and what to do. None for our own weights, and for what is unknown or damaged."""
    if data.startswith(b"PK"):
        return _archive(data, name)
    if data.startswith(_OLD_TORCH_START):
        return _pickled(data, name)
    if data[:_DIGEST_BYTES] == hashlib.sha256(memoryview(data)[_DIGEST_BYTES:]).digest():
        return (
            "a running trial's checkpoint. Go on with `aro resume`, or give the weights that `aro status` names."
        )
    if data[8:10] == b'{"' and int.from_bytes(data[:8], "little") <= len(data):
        return f"a safetensors file. {_OURS} For a pretrained timm network, use --backbone timm/NAME."
    if _ONNX_START.match(data):
        return f"an ONNX model, which runs under onnxruntime. {_OURS}"
    if data.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer. Fetch the file itself with `git lfs pull`."
    return None


def _archive(data: bytes, name: str) -> str | None:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            members = {member.partition("/")[2]: member for member in archive.namelist()}
            if "constants.pkl" in members:
                return f"a TorchScript model. {_OURS}"
            with archive.open(members["data.pkl"]) as file:
                return _pickled(file.read(len(data)), name)
    except Exception:  # Damaged archives fail in a dozen ways.
        return None


def _pickled(pickle: bytes, name: str) -> str | None:
    if b"aro_weights" in pickle:
        return None
    if b"aro_checkpoint" in pickle:
        return "a training's checkpoint. Give the best.pt or last.pt beside it, or repeat `aro train` to go on."
    if b"ultralytics." in pickle:
        return (
            f"an Ultralytics model. Tune it with `aro search --trainer ultralytics --model {name}`, and run it "
            "with Ultralytics' own `yolo val`, `yolo predict` or `yolo export`."
        )
    if b"models.yolo" in pickle:
        return f"a model of the YOLOv5 or YOLOv7 repository, which only that code can run. {_OURS}"
    return f"another program's PyTorch file. {_OURS}"
