"""What a training starts from: a weights file, a pretrained network, or nothing.

Torch is imported only when there are weights to read, so that a search's driver can start without it.
"""

import msgspec

from aro_datasets.storage.store import read_location
from aro_detector.config.settings import TrainOptions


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
