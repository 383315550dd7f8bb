"""The hyperparameters that all families share, and the full set of a model."""

from collections.abc import Mapping

from aro_datasets.errors import refuse_unknown
from aro_detector.families import FAMILIES
from aro_detector.families.architecture import PRETRAINED, Architecture
from aro_detector.families.family import Family
from aro_detector.families.hyperparameter import NOT_NEGATIVE, Hyperparameter, Value

_H = Hyperparameter
_OPTIMIZATION = (
    _H("optimizer", "muon", "Update rule", choices=("muon", "adamw", "sgd"), searched=False),
    _H("lr", 0.004, "Peak learning rate", (3e-4, 3e-2), NOT_NEGATIVE, log=True),
    _H(
        "backbone_lr",
        0.2,
        "A pretrained backbone's share of the learning rate",
        (0.01, 1.0),
        log=True,
        part=PRETRAINED,
    ),
    _H("final_lr", 0.05, "Last learning rate, as a share of the peak", (0.005, 0.5), log=True),
    _H("momentum", 0.9, "Momentum; beta 1 for AdamW", (0.7, 0.98), (0.0, 0.999)),
    _H("weight_decay", 0.05, "Decoupled decay of convolution weights", (1e-3, 0.5), NOT_NEGATIVE, log=True),
    _H("warmup", 0.05, "Share of the run over which the learning rate rises", (0.0, 0.25)),
    _H("ema", 0.03, "Share of the steps so far that the weight average spans", (0.005, 0.2), log=True),
    _H("batch", 16, "Images in a step", (4, 64), (2, 4096), log=True, searched=False),
)
_AUGMENTATION = (
    _H(
        "enhance",
        "none",
        "Image enhancement, in training and afterwards",
        choices=("none", "underwater"),
        searched=False,
    ),
    _H(
        "shape",
        "square",
        "Whether samples are squares, or rectangles of the images' usual shape",
        choices=("square", "rectangle"),
        searched=False,
    ),
    _H("copy_paste", 0.0, "Chance that each quarter of a sample gets a pasted small object"),
    _H("mosaic", 0.8, "Chance that a sample joins four images"),
    _H("mosaic_off", 0.15, "Share of the run, at its end, without mosaic or pasting", (0.0, 0.5)),
    _H("scale", 0.4, "Zoom varies by this much either way", (0.0, 0.8), (0.0, 0.95)),
    _H("translate", 0.1, "Largest shift, as a share of the image size", (0.0, 0.4)),
    _H("degrees", 0.0, "Largest rotation", (0.0, 30.0), (0.0, 180.0)),
    _H("shear", 0.0, "Largest shear, in degrees", (0.0, 10.0), (0.0, 40.0)),
    _H("fliplr", 0.5, "Chance of a left-right flip", (0.0, 0.5)),
    _H("flipud", 0.0, "Chance of an up-down flip", (0.0, 0.5)),
    _H("hue", 0.015, "Largest hue shift, in turns of the colour wheel", (0.0, 0.1), (0.0, 0.5)),
    _H("saturation", 0.5, "Saturation varies by this much either way", (0.0, 0.9)),
    _H("brightness", 0.3, "Brightness varies by this much either way", (0.0, 0.8)),
)
AUGMENTATION = frozenset(each.name for each in _AUGMENTATION)


def _declared(family: Family) -> list[Hyperparameter]:
    """All hyperparameters of a family's models. Their order decides a search's candidates for a seed."""
    replacements = {each.name: each for each in family.hyperparameters}
    ordered = *_OPTIMIZATION, *family.hyperparameters, *_AUGMENTATION, *family.decoding
    return list(({each.name: each for each in ordered} | replacements).values())


HYPERPARAMETERS = tuple({each.name: each for family in reversed(FAMILIES) for each in _declared(family)}.values())
"""Those of all families, each as the first of them declares it."""


def hyperparameters_of(architecture: Architecture) -> dict[str, Hyperparameter]:
    return {each.name: each for each in _declared(architecture.family) if each.part in {None, *architecture.parts}}


def effective_values(architecture: Architecture, given: Mapping[str, object]) -> dict[str, Value]:
    """A checked value for each of the model's hyperparameters, the default where none is given."""
    declared = hyperparameters_of(architecture)
    refuse_unknown(given, declared, f"{architecture.model} hyperparameter")
    return {name: each.check(given.get(name, each.default)) for name, each in declared.items()}
