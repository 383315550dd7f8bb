"""The settings of one training, from an exported or hand-written file and from flags."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from aro_datasets.errors import AroError
from aro_detector.config.settings import TrainSettings
from aro_detector.config.settings_file import convert, predates_recipes, read_settings_file, source_of
from aro_detector.engine.runtime import device_name, training_device
from aro_detector.training.merged_settings import merged_settings


class TrainRequest:
    """What a file, and flags that override it, ask of a training. The dataset then decides the defaults.

    `begun` holds the stored settings of the training that is to go on, which keeps the defaults that it had.
    """

    def __init__(
        self, file: Path | None, flags: Mapping[str, Any], begun: Mapping[str, Any] | None = None
    ) -> None:
        written, former = read_settings_file(file), bool(begun and predates_recipes(begun))
        written.pop("mode", None)  # Each device's self-check decides its mode.
        self._flags, self._measured_on = flags, written.pop("device", None)
        self._merged = merged_settings(written, file, flags, former)
        self._alone = _file_alone(written, file, flags, former) if file else self._merged
        self._recipe_values = {} if former else source_of(begun or {}).get("recipe_values")
        if isinstance(values := written.get("hyperparameters"), dict):
            before, now = (_settings({**each, "hyperparameters": {}}) for each in (self._alone, self._merged))
            if "model" in written and before.architecture.family is not now.architecture.family:
                raise AroError(
                    f"{file} has hyperparameters for {before.model}, which do not carry to {now.model}. "
                    "Leave out --hyp or --model."
                )
            gone = before.hyperparameters.keys() - now.hyperparameters.keys()  # Flags may take a part away.
            self._merged["hyperparameters"] = {name: value for name, value in values.items() if name not in gone}
            is_complete = "source" in written and (before.architecture, before.recipe) == (
                now.architecture,
                now.recipe,
            )
            if is_complete and self._recipe_values is None:
                self._recipe_values = {}  # What the file lacks is newer than it.
        self.options = _settings(self._merged)
        """Checked, and final but for the hyperparameters' defaults and the use of the device."""

    def settings(self, images: int | None) -> TrainSettings:
        """The settings for a dataset with so many training images.

        An export names the device on which it was measured. Its threads, compilation and precision serve to repeat
        that training exactly, and would only slow down a different training or another device.
        """
        values = self.options.recipe_values(images) if self._recipe_values is None else self._recipe_values
        settings, flags = _settings(self._merged, values), self._flags
        if self._measured_on is None:
            return settings
        other_device = self._measured_on != device_name(training_device())
        if other_device or settings != _settings(self._alone, values):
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


def _file_alone(written: dict[str, Any], file: Path, flags: Mapping[str, Any], former: bool) -> dict[str, Any]:
    """The settings without the flags. The file may count on one for its backbone, or to replace lost weights."""
    stated = {key: value for key, value in written.items() if key != "weights" or key not in flags}
    needed = {"backbone": flags["backbone"]} if "backbone" in flags.keys() - written.keys() else {}
    return merged_settings(stated, file, needed, former)


def _settings(document: Mapping[str, Any], recipe_values: Any = None) -> TrainSettings:
    source = {"revision": source_of(document).get("revision"), "recipe_values": recipe_values}
    return convert(TrainSettings, {**document, "source": source}, "hyperparameters")
