"""The settings of one training, from an exported or hand-written file and from flags."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from aro_detector.hyperparameters import hyperparameters_of
from aro_detector.runtime import best_device, device_name
from aro_detector.settings import TrainSettings
from aro_detector.settings_file import convert, read_settings_file


def load_train_settings(file: Path | None, flags: Mapping[str, Any]) -> TrainSettings:
    """Flags override the file.

    An export names the device on which it was measured. Its threads, compilation and precision serve to repeat
    that training exactly, and would only slow down a different training or another device.
    """
    document = read_settings_file(file)
    document.pop("source", None)
    measured_on = document.pop("device", None)
    recorded = convert(TrainSettings, document, "hyperparameters")
    if "model" in flags:
        own = hyperparameters_of(flags["model"].lower())
        document["hyperparameters"] = {
            name: value for name, value in recorded.hyperparameters.items() if name in own
        }
    settings = convert(TrainSettings, document | dict(flags), "hyperparameters")
    if measured_on is None:
        return settings
    other_device = measured_on != device_name(best_device())
    if other_device or settings != recorded:
        settings = msgspec.structs.replace(settings, threads=flags.get("threads"), compile=flags.get("compile"))
    if "precision" not in flags and other_device and settings.precision != "fp32":
        settings = msgspec.structs.replace(settings, precision="auto")
    return settings
