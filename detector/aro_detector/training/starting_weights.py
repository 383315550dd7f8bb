"""What a training starts from: a weights file, a pretrained network, or nothing.

Torch is imported only when there are weights to read, so that a search's driver can start without it.
"""

from collections.abc import Mapping
from typing import Any

from aro_datasets.storage.store import read_location
from aro_detector.config.settings import TrainOptions


def starting_weights(options: TrainOptions, revision: str | None = None) -> bytes | None:
    """Read and check the weights file. A download becomes such a file, so that a run can keep it for workers.

    `revision` is the `Origin.revision` of an earlier download, which this one must repeat.
    """
    architecture = options.architecture
    tensors = None if options.weights else architecture.family.pretrained_tensors(architecture)
    if not (options.weights or tensors):
        return None
    from aro_detector.training.weights import Weights

    if tensors:
        unused = {each.name: 0.0 for each in architecture.family.decoding}
        return Weights(architecture, [], options.imgsz, unused, tensors).to_bytes()
    data = read_location(location := str(options.weights))
    Weights.from_bytes(data, location).refuse_other(architecture)
    return data


def with_model_of_weights(document: Mapping[str, Any]) -> dict[str, Any]:
    """Add the model of the weights file to settings that name such a file and no model."""
    if not isinstance(location := document.get("weights"), str) or "model" in document:
        return dict(document)
    from aro_detector.training.weights import Weights

    architecture = Weights.from_bytes(read_location(location), location).architecture
    return {name: getattr(architecture, name) for name in ("model", "without", "backbone")} | dict(document)
