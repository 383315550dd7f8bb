"""Reads which networks, sizes and lengths a spec leaves to the search."""

import itertools
from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from aro_cluster.run.spec import RunSpec
from aro_cluster.search.space import Parameter
from aro_cluster.search.staged.levers import LEVERS, NETWORK_KEYS
from aro_cluster.trainers.space import read_space
from aro_datasets.errors import AroError, refuse_unknown
from aro_detector.config.recipes import SEARCHED_NETWORKS
from aro_detector.config.settings import MOST_EPOCHS, TrainOptions
from aro_detector.config.settings_file import convert
from aro_detector.families.hyperparameter import Hyperparameter
from aro_detector.training.merged_settings import merged_settings

SIZES = (96, 128, 160, 192, 224, 256, 320, 384, 448, 512, 640, 768, 896, 1024)

_LONGEST = 300
_MOST_NETWORKS, _MOST_SIZES = 16, 32
_FIX_THE_NETWORK = ("weights", "without", "freeze")


class Choices(NamedTuple):
    """What the result may be."""

    networks: list[TrainOptions]
    sizes: list[int]
    epochs: tuple[int, int]
    are_usual: bool
    """Whether the spec lists no networks and no sizes of its own."""


def is_staged(spec: RunSpec) -> bool:
    return spec.trainer == "aro" and any(name in spec.space for name in LEVERS)


def opened(space: Mapping[str, Any], said: Container[str], flags: Container[str]) -> dict[str, Any]:
    """The space with an entry for each lever that the user has not fixed. A flag fixes one that the file opens.

    `said` are the keys of the file and the flags. Giving the model, size and length fixes the backbone too.
    """
    fixed = {name for name in LEVERS if name in said} | ({"epochs"} if "final_epochs" in said else set())
    if any(name in said for name in _FIX_THE_NETWORK) or (
        {"imgsz", "epochs"} <= fixed and fixed & {*NETWORK_KEYS}
    ):
        fixed |= {*NETWORK_KEYS}
    written = {name: entry for name, entry in space.items() if not (name in LEVERS and name in flags)}
    return {name: {} for name in LEVERS if name not in fixed} | written


def choices_of(spec: RunSpec, defaults: TrainOptions, longer_side: int = SIZES[-1]) -> Choices:
    """By default, sizes end where they would only enlarge images with this longer side."""
    enough = next((size for size in SIZES if size >= longer_side), SIZES[-1])
    largest = max(enough, defaults.imgsz)
    size = _numbers(spec, "imgsz", defaults.imgsz, (min(SIZES[0], defaults.imgsz), largest), (64, 4096))
    length = _numbers(spec, "epochs", spec.proof_epochs, (1, max(_LONGEST, spec.proof_epochs)), (1, MOST_EPOCHS))
    if length.choices:
        raise AroError("epochs: give a range, as in {low: 10, high: 100}. The search fits the length to the time.")
    within = (each for each in (*SIZES, defaults.imgsz) if size.low <= each <= size.high)
    sizes = sorted(size.choices or {*within, int(size.low), int(size.high)})
    if len(sizes) > _MOST_SIZES:
        raise AroError(f"imgsz has {len(sizes)} choices. The most is {_MOST_SIZES}.")
    for each in sizes:
        TrainOptions(imgsz=each)  # Refuses a size that no detector takes.
    are_usual = not any(spec.space.get(name) for name in ("imgsz", *NETWORK_KEYS))
    return Choices(_networks(spec, defaults), sizes, (int(length.low), int(length.high)), are_usual)


def _numbers(spec: RunSpec, name: str, default: int, usual: tuple[int, int], limits: tuple[int, int]) -> Parameter:
    entry, declared = spec.space.get(name, default), Hyperparameter(name, default, "", usual, limits)
    if isinstance(entry, dict):
        refuse_unknown(entry, ("low", "high", "choices"), f"{name} key")
    # A second axis, since a space must have something to search.
    parameters, values = read_space({name: entry}, {name: declared, "": Hyperparameter("", 0.0, "")})
    return parameters[0] if parameters[0].name else Parameter(name, values[name], values[name])


def _networks(spec: RunSpec, defaults: TrainOptions) -> list[TrainOptions]:
    """Each listed model on each listed backbone. An open one takes the usual values that go with the other."""
    models, backbones = (_names(spec, name, getattr(defaults, name)) for name in NETWORK_KEYS)
    own = defaults.model, defaults.backbone
    pairs: Sequence[tuple[str, str | None]]
    if models and backbones:
        pairs = list(itertools.product(models, backbones))
    elif models:
        pairs = [(model, "auto") for model in models] + [each for each in SEARCHED_NETWORKS if each[0] in models]
    elif backbones:
        usual = [each for each in SEARCHED_NETWORKS if each[1] in backbones]
        pairs = [(defaults.model, each) for each in backbones] + usual
    else:
        pairs = [own, *SEARCHED_NETWORKS]
    if len(pairs) > _MOST_NETWORKS:
        raise AroError(
            f"The space has {len(pairs)} pairs of a model and a backbone. The most is {_MOST_NETWORKS}."
        )
    found = {}
    for model, backbone in pairs:
        options = defaults
        if (model, backbone) != own:
            flags = {"model": model, "backbone": backbone}
            others = msgspec.to_builtins(defaults) | {"freeze": None, "weights": None, "without": ()}
            options = convert(TrainOptions, others | merged_settings({}, Path(), flags), "space")
        found[options.model, options.backbone] = options
    if own in found:
        found[own] = defaults
    if defaults.weights and list(found) != [own]:
        raise AroError("--weights gives the model and the backbone, so the space cannot list others.")
    return list(found.values())


def _names(spec: RunSpec, key: str, fixed: str) -> list[str]:
    """The names that the spec allows, or none for the usual ones."""
    entry = spec.space.get(key, fixed)
    if entry == {}:
        return []
    if isinstance(entry, dict):
        refuse_unknown(entry, ("choices",), f"{key} key")
        entry = entry["choices"]
    names = entry if isinstance(entry, list) else [entry]
    if not (names and all(isinstance(each, str) and each for each in names)):
        raise AroError(f"{key} must be a list of names, or {{}} for the usual ones.")
    return names
