"""The settings of one training, from an exported or hand-written file and from flags."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from aro_detector.config.settings import TrainSettings
from aro_detector.config.settings_file import convert, predates_recipes, read_settings_file
from aro_detector.engine.runtime import device_name, training_device
from aro_detector.training.merged_settings import merged_settings


class TrainRequest:
    """What a file, and flags that override it, ask of a training. The dataset then decides the defaults.

    `begun` holds the stored settings of the training that is to go on, which keeps the defaults that it had.
    """

    def __init__(
        self, file: Path | None, flags: Mapping[str, Any], begun: Mapping[str, Any] | None = None
    ) -> None:
        written = read_settings_file(file)
        written.pop("mode", None)  # Each device's self-check decides its mode.
        self._flags, self._measured_on = flags, written.pop("device", None)
        former = bool(begun and predates_recipes(begun))
        self._merged = merged_settings(written, file, flags, former)
        # The file by itself. It may count on a flag for its backbone, or name weights that a flag replaces.
        alone = {key: value for key, value in written.items() if key != "weights" or key not in flags}
        needed = {"backbone": flags["backbone"]} if "backbone" in flags.keys() - written.keys() else {}
        self._written = merged_settings(alone, file, needed, former) if file else self._merged
        self._kept = {} if former else _source(begun or {}).get("recipe_values")
        now = _settings(self._merged | {"hyperparameters": {}})
        if isinstance(values := written.get("hyperparameters"), dict):
            before = _settings(self._written | {"hyperparameters": {}})
            gone = before.hyperparameters.keys() - now.hyperparameters.keys()  # Flags may take a part away.
            self._merged["hyperparameters"] = {name: value for name, value in values.items() if name not in gone}
            if self._kept is None and "source" in written and "recipe" not in flags:
                # A file of ours is complete, so what it lacks is newer than it, unless the flags add a part.
                self._kept = {} if before.architecture == now.architecture else None
        self.options = _settings(self._merged)
        """Checked, and final but for the hyperparameters' defaults and the use of the device."""

    def settings(self, images: int | None) -> TrainSettings:
        """The settings for a dataset with so many training images.

        An export names the device on which it was measured. Its threads, compilation and precision serve to repeat
        that training exactly, and would only slow down a different training or another device.
        """
        values = self.options.recipe_values(images) if self._kept is None else self._kept
        settings, flags = _settings(self._merged, values), self._flags
        if self._measured_on is None:
            return settings
        other_device = self._measured_on != device_name(training_device())
        if other_device or settings != _settings(self._written, values):
            settings = msgspec.structs.replace(
                settings, threads=flags.get("threads"), compile=flags.get("compile")
            )
        if "graphs" not in flags and other_device:
            settings = msgspec.structs.replace(settings, graphs=True)
        if "precision" not in flags and other_device and settings.precision != "fp32":
            settings = msgspec.structs.replace(settings, precision="auto")
        return settings


def load_train_settings(file: Path | None, flags: Mapping[str, Any]) -> TrainSettings:
    """The settings of a new training, on a dataset of unknown size."""
    return TrainRequest(file, flags).settings(None)


def _settings(document: Mapping[str, Any], recipe_values: Any = None) -> TrainSettings:
    source = {"revision": _source(document).get("revision"), "recipe_values": recipe_values}
    return convert(TrainSettings, {**document, "source": source}, "hyperparameters")


def _source(document: Mapping[str, Any]) -> Mapping[str, Any]:
    return source if isinstance(source := document.get("source"), dict) else {}
