"""What a training starts from: a weights file, a pretrained network, or nothing.

Torch is imported only when there are weights to read, so that a search's driver can start without it.
"""

from collections.abc import Mapping
from typing import Any

import msgspec

from aro_datasets.storage.store import read_location
from aro_detector.config.settings import TrainOptions
from aro_detector.families.architecture import model_names
from aro_detector.families.pretrained.names import spelled


def starting_weights(options: TrainOptions, revision: str | None = None) -> bytes | None:
    """Read and check the weights file. A download becomes such a file, so that a run can keep it for workers.

    `revision` is the `Origin.revision` of an earlier download, which this one must repeat.
    """
    architecture = options.architecture
    downloaded = None if options.weights else architecture.family.download(architecture, revision)
    if not (options.weights or downloaded):
        return None
    from aro_detector.training.weights import Weights

    if downloaded:
        origin, tensors = downloaded
        architecture = msgspec.structs.replace(architecture, origin=origin)
        unused = {each.name: 0.0 for each in architecture.family.decoding}
        return Weights(architecture, [], options.imgsz, unused, tensors).to_bytes()
    data = read_location(location := str(options.weights))
    Weights.from_bytes(data, location).refuse_other(architecture)
    return data


def with_model_of_weights(document: Mapping[str, Any]) -> dict[str, Any]:
    """Spell the networks' names in settings, and add the model of a weights file that comes without one."""
    document = dict(document)
    for key, own_names in {"model": model_names(), "backbone": ("none",)}.items():
        if isinstance(name := document.get(key), str):
            document[key] = spelled(name, own_names)
    if not isinstance(location := document.get("weights"), str) or "model" in document:
        return document
    from aro_detector.training.weights import Weights

    architecture = Weights.from_bytes(read_location(location), location).architecture
    return {name: getattr(architecture, name) for name in ("model", "without", "backbone")} | dict(document)
