"""Ultralytics' hyperparameters, and the arguments that make it train with them."""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from aro_cluster.run.spec import RunSpec
from aro_cluster.trainers.conditions import applying
from aro_cluster.trainers.space import SpaceAndDefaults, read_space
from aro_cluster.trainers.ultralytics_models import models_of
from aro_datasets.errors import AroError
from aro_datasets.schema import Summary
from aro_detector.families.hyperparameter import Hyperparameter

_H = Hyperparameter
_ANY = (0.0, 1e12)
_NOMINAL_BATCH, _MOST_ADAMW_STEPS = 64, 10_000
_SHARES = {"warmup_epochs": "warmup_share", "close_mosaic": "close_mosaic_share"}
"""Their counts of epochs, and the shares that we search so that a short trial has a long one's schedule."""

# Its defaults, and mostly its tuner's ranges. copy_paste is left out: it does nothing to boxes.
HYPERPARAMETERS = (
    _H("optimizer", "AdamW", "Update rule", choices=("AdamW", "MuSGD", "SGD"), searched=False),
    _H("lr0", 0.01, "Peak learning rate", limits=(0.0, 1.0), log=True),
    _H("lrf", 0.01, "Last learning rate, as a share of the peak", (0.005, 1.0), log=True),
    _H("momentum", 0.937, "Momentum; beta 1 for AdamW", (0.7, 0.98)),
    _H("weight_decay", 0.0005, "Weight decay", (1e-5, 0.01), log=True),
    _H("warmup_share", 0.03, "Share of the run over which the learning rate rises", (0.0, 0.25)),
    _H("warmup_momentum", 0.8, "First momentum, but not for AdamW", (0.0, 0.95), searched=False),
    _H("warmup_bias_lr", 0.0, "The biases' first learning rate", (0.0, 0.2), searched=False),
    _H("batch", 16, "Images in a step", (4, 64), (2, 4096), log=True),
    _H("nbs", _NOMINAL_BATCH, "Images between updates", (8, 64), (1, 4096), log=True),
    _H("box", 7.5, "Weight of the box loss", (1.0, 20.0), _ANY, log=True),
    _H("cls", 0.5, "Weight of the class loss", (0.1, 4.0), _ANY, log=True),
    _H("cls_pw", 0.0, "How far rare classes are weighted up"),
    _H("dfl", 1.5, "Weight of the distribution focal loss", (0.4, 12.0), _ANY, log=True),
    _H("hsv_h", 0.015, "Hue jitter", (0.0, 0.1)),
    _H("hsv_s", 0.7, "Saturation jitter", (0.0, 0.9)),
    _H("hsv_v", 0.4, "Brightness jitter", (0.0, 0.9)),
    _H("degrees", 0.0, "Largest rotation", (0.0, 45.0), (0.0, 180.0)),
    _H("translate", 0.1, "Largest shift", (0.0, 0.9)),
    _H("scale", 0.5, "Zoom jitter", (0.0, 0.95)),
    _H("shear", 0.0, "Largest shear", (0.0, 10.0), (0.0, 180.0)),
    _H("perspective", 0.0, "Perspective jitter", (0.0, 0.001)),
    _H("flipud", 0.0, "Chance of an up-down flip", (0.0, 0.5)),
    _H("fliplr", 0.5, "Chance of a left-right flip", (0.0, 0.5)),
    _H("bgr", 0.0, "Chance of swapped channels", (0.0, 0.5)),
    _H("mosaic", 1.0, "Chance of a mosaic"),
    _H("mixup", 0.0, "Chance of mixup"),
    _H("cutmix", 0.0, "Chance of cutmix"),
    _H("close_mosaic_share", 0.1, "Share of the run, at its end, without mosaic", (0.0, 0.5)),
)


def ultralytics_space(spec: RunSpec, summary: Summary | None) -> SpaceAndDefaults:
    """The space and its defaults, which are what `optimizer=auto` does in a training of the final length."""
    for theirs, ours in _SHARES.items():
        if theirs in spec.space:
            raise AroError(f"Give {theirs} as {ours}, a share of the training from 0 to 1.")
    declared, epochs = {each.name: each for each in HYPERPARAMETERS}, spec.proof_epochs
    model, models = Path(spec.options["model"]).name, tuple(Path(each).name for each in models_of(spec))
    if "model" in spec.space:
        declared = {"model": _H("model", model, "The network that is trained", choices=models)} | declared
        written = applying(spec.space | {"model": spec.space["model"] | {"choices": models}}, declared, None)
    else:
        written = applying(spec.space, declared, {"model": model})

    def first(name: str, usual: Any) -> Any:
        edit = written.get(name, usual)
        if isinstance(edit, dict):
            edit = edit.get("default", usual)
        return declared[name].check(usual if isinstance(edit, list) else edit)

    images, classes = (summary.splits["train"].images, len(summary.classes)) if summary else (1, 1)
    steps = math.ceil(images / max(first("batch", 16), first("nbs", _NOMINAL_BATCH))) * epochs
    optimizer = first("optimizer", "MuSGD" if steps > _MOST_ADAMW_STEPS else "AdamW")
    # For MuSGD `auto` also says 0.9, but the warm-up then moves it to the usual value.
    rate, momentum = (round(0.01 / (4 + classes), 6), 0.9) if optimizer == "AdamW" else (0.01, 0.937)
    warmup, closing = min(3, epochs - 1) / epochs, min(10 / epochs, 1.0)
    changes: dict[str, dict[str, Any]] = {
        "optimizer": {"default": optimizer},
        # A command that fixes the model and the batch keeps the space that it has always had.
        "nbs": {"searched": "model" in written or isinstance(written.get("batch", {}), dict)},
        "lr0": {"default": rate, "range": (rate / 10, rate * 10)},
        "momentum": {"default": momentum},
        "warmup_momentum": {"searched": optimizer != "AdamW"},
        "warmup_share": {"default": warmup, "range": (0.0, max(warmup, 0.25))},
        "close_mosaic_share": {"default": closing, "range": (0.0, max(closing, 0.5))},
    }
    declared |= {name: dataclasses.replace(declared[name], **change) for name, change in changes.items()}
    return read_space(written, declared)


def loaders(threads: int) -> int:
    """A trial's `workers`: one for each of its cores, up to Ultralytics' default."""
    return min(threads, 8)


def training_arguments(values: Mapping[str, Any], epochs: int, imgsz: int, seed: int) -> dict[str, Any]:
    """Ultralytics' arguments for these hyperparameters, in a trial and in its export alike."""
    arguments = {name: value for name, value in values.items() if name not in _SHARES.values()}
    return arguments | {
        "warmup_epochs": round(values["warmup_share"] * epochs, 6),
        "close_mosaic": round(values["close_mosaic_share"] * epochs),
        "epochs": epochs,
        "imgsz": imgsz,
        "seed": seed % 2**31,
        "patience": 0,
    }
