"""The settings of one training, from an exported or hand-written file and from flags."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from aro_detector.config.settings import TrainSettings
from aro_detector.config.settings_file import convert, read_settings_file
from aro_detector.engine.runtime import device_name, training_device
from aro_detector.training.starting_weights import with_model_of_weights


def load_train_settings(file: Path | None, flags: Mapping[str, Any]) -> TrainSettings:
    """Read a training's settings from a file and from flags, which override it.

    An export names the device on which it was measured. Its threads, compilation and precision serve to repeat
    that training exactly, and would only slow down a different training or another device.
    """
    document = read_settings_file(file)
    for name in ("source", "mode"):  # Each device's self-check decides its mode.
        document.pop(name, None)
    measured_on = document.pop("device", None)
    merged = with_model_of_weights(document | dict(flags))
    if isinstance(values := document.get("hyperparameters"), dict):
        # Flags may take away a part that the file's model has.
        before, now = (_hyperparameter_names(each) for each in (with_model_of_weights(document), merged))
        merged["hyperparameters"] = {name: value for name, value in values.items() if name not in before - now}
    settings = convert(TrainSettings, merged, "hyperparameters")
    if measured_on is None:
        return settings
    recorded = convert(TrainSettings, document, "hyperparameters")
    other_device = measured_on != device_name(training_device())
    if other_device or settings != recorded:
        settings = msgspec.structs.replace(settings, threads=flags.get("threads"), compile=flags.get("compile"))
    if "graphs" not in flags and other_device:
        settings = msgspec.structs.replace(settings, graphs=True)
    if "precision" not in flags and other_device and settings.precision != "fp32":
        settings = msgspec.structs.replace(settings, precision="auto")
    return settings


def _hyperparameter_names(document: Mapping[str, Any]) -> set[str]:
    settings = convert(TrainSettings, {**document, "hyperparameters": {}}, "hyperparameters")
    return set(settings.hyperparameters)
