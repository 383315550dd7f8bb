"""The Ultralytics models that a spec names, and the archive in which a run keeps them if there are several."""

import io
import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from aro_cluster.run.spec import RunSpec
from aro_datasets.errors import AroError

DEFAULT_MODELS = ("yolo26n.pt", "yolo26s.pt")
"""The pretrained network that `yolo train` starts from, and its next size."""
ARCHIVE_SUFFIX = ".zip"

_FORMER_MODEL = "yolo11n.yaml"
_FLOPS = "flops.json"


class Model(NamedTuple):
    data: bytes | None
    """Its file. None for an architecture that comes with Ultralytics."""
    flops: int


def with_models(
    written: Mapping[str, Any], file: Path | None, flags: Mapping[str, Any], former: bool
) -> dict[str, Any]:
    """The flags over the file, with trial 0's model as `model`, and any choice of models in the space."""
    merged = {**written, **flags}
    if not isinstance(space := merged.get("space", {}), dict):
        return merged  # It is refused with the other mistakes of form.

    def located(name: Any) -> Any:
        beside = file and isinstance(name, str) and (file.parent / name).is_file()
        return str((file.parent / name).absolute()) if file and beside else name

    model = flags.get("model", located(written.get("model", _FORMER_MODEL if former else None)))
    others = {name: entry for name, entry in space.items() if name != "model"}
    # A flag overrides the file's space, but not a space that was given beside it.
    if model is not None and ("model" not in space or ("model" in flags and "space" not in flags)):
        return merged | {"model": model, "space": others}
    entry = _entry(space.get("model", {}))
    choices = list(dict.fromkeys(map(located, entry["choices"])))
    if len({Path(each).name.lower() for each in choices}) < len(choices):
        raise AroError("model: the choices need different file names, by which trials know them.")
    if (first := located(entry.pop("default", model if model in choices else choices[0]))) not in choices:
        raise AroError(f"model: the default must be one of {choices}, not {first!r}.")
    searched = {"model": entry | {"choices": choices}} if len(choices) > 1 else {}
    return merged | {"model": first, "space": others | searched}


def _entry(written: Any) -> dict[str, Any]:
    entry = (
        written if isinstance(written, dict) else {"choices": [written] if isinstance(written, str) else written}
    )
    entry = {"choices": list(DEFAULT_MODELS), **entry}
    if not (isinstance(names := entry["choices"], list) and names and all(isinstance(n, str) for n in names)):
        raise AroError(
            f"model: write a list of Ultralytics' names or files, such as [{', '.join(DEFAULT_MODELS)}]."
        )
    return entry


def models_of(spec: RunSpec) -> list[str]:
    """The models that trials may have, as the user named them."""
    return spec.space["model"]["choices"] if "model" in spec.space else [spec.options["model"]]


def archive_of(models: Mapping[str, Model]) -> bytes:
    """The same models give the same bytes, so a repeated command finds its run."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_FLOPS), json.dumps({name: each.flops for name, each in models.items()}))
        for name, each in models.items():
            if each.data:
                archive.writestr(zipfile.ZipInfo(name), each.data)
    return buffer.getvalue()


def file_in(data: bytes, name: str) -> bytes | None:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return archive.read(name) if name in archive.namelist() else None


def flops_in(data: bytes) -> dict[str, int]:
    return json.loads(file_in(data, _FLOPS) or "{}")
