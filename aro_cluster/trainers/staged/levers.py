"""Downloads and measures what a staged search may choose, and keeps what is within the limits."""

import itertools
import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import msgspec
import numpy as np

from aro_cluster.run.spec import RunSpec
from aro_cluster.search.staged.beliefs import score_belief, table_of
from aro_cluster.search.staged.levers import Levers, Network, Regime, Shortfall, Work
from aro_cluster.trainers import StartingFile
from aro_cluster.trainers.built_in import BuiltInTrainer, start_of
from aro_cluster.trainers.staged.choices import SIZES, Choices, choices_of, is_staged
from aro_cluster.trainers.staged.knowledge import knowledge, unit_length, unit_size
from aro_datasets.errors import AroError, refuse_unknown
from aro_datasets.schema import Dataset
from aro_datasets.storage.cache import content_key
from aro_detector.config.hyperparameters import hyperparameters_of
from aro_detector.config.settings import TrainOptions
from aro_detector.families.architecture import FROZEN

if TYPE_CHECKING:
    from aro_detector.inference.speed import Speed

WEIGHTS_FOLDER = "weights"

_USUAL_CAP = 2
"""Without a limit, a network may take so many times the defaults' work."""
_SAMPLED_IMAGES = 300
_PASSES_IN_TRAINING = 3
"""A backward pass is twice the work of a forward one."""


class Measured(NamedTuple):
    levers: Levers
    starts: list[StartingFile]
    """What the run must keep a copy of."""


def has_limit(spec: RunSpec) -> bool:
    return bool(spec.max_latency or spec.max_gflops)


def measured(spec: RunSpec, dataset: Dataset, own: StartingFile | None, note: Callable[[str], None]) -> Measured:
    """`own` is the start of the spec's own network. Raises if nothing is within the limits."""
    from aro_detector.inference.speed import speeds
    from aro_detector.training.weights import Weights

    defaults: TrainOptions = BuiltInTrainer.settings(spec)
    longer_side, box_side = _usual_sides(dataset)
    choices = choices_of(spec, defaults, longer_side)
    starts = _starts(choices, defaults, own, note)
    sizes = sorted({*choices.sizes, *(size for size in SIZES if size < choices.sizes[-1] and is_staged(spec))})
    loaded = [(options, start and Weights.from_bytes(start.data, options.network)) for options, start in starts]
    file = Path(spec.latency_file) if spec.latency_file else None
    machine, by_network = speeds(loaded, sizes, len(dataset.summary.classes), file=file, limit_ms=spec.max_latency)
    most_ms, most_gflops, limit = _limits(spec, choices, by_network[0].get(defaults.imgsz))
    kept, networks = [], []
    for (options, start), speed in zip(starts, by_network, strict=True):
        allowed = {size: each for size, each in speed.items() if each.ms <= most_ms and each.gflops <= most_gflops}
        if allowed.keys() & choices.sizes:
            kept.append((options, start))
            networks.append(_network(options, start, allowed))
    if not networks:
        size = choices.sizes[0]
        least, (options, _) = min(
            zip((each[size] for each in by_network), starts, strict=True), key=lambda each: each[0].ms
        )
        raise AroError(
            f"Nothing is within the limit of {limit}. The quickest is {options.network} at {size} px, with "
            f"{least.ms:.1f} ms and {least.gflops:.2f} GFLOPs on {machine}."
        )
    declared = {
        name: each for options, _ in kept for name, each in hyperparameters_of(options.architecture).items()
    }
    _refuse_idle(spec, kept[0][0], set(declared))

    def levers(regime: Regime, limited: bool) -> Levers:
        units = unit_size(box_side), unit_length(dataset.summary.splits["train"].images)
        examples = {name: each.default for name, each in declared.items()}
        bounds = choices.sizes, choices.epochs
        return Levers(networks, *bounds, regime, limited, *units, knowledge().powers, limit, machine, examples)

    epochs = int(np.clip(spec.proof_epochs, *choices.epochs))
    size = min(choices.sizes, key=lambda each: abs(each - defaults.imgsz))
    usual = Regime(0, size, epochs)
    if kept[0][0] is defaults and size in networks[0].gflops:
        found = levers(usual, (size, epochs) != (defaults.imgsz, spec.proof_epochs))
    else:
        found = levers(_best_expected(levers(usual, True)), True)
    return Measured(found, [start for _, start in kept if start])


def _usual_sides(dataset: Dataset) -> tuple[int, float]:
    """The median of the images' longer sides, and that of the boxes' sides as a share of those."""
    labelled = (each.annotation for each in dataset.samples("train") if len(each.annotation.trained_labels))
    sides, boxes = [], []
    for each in itertools.islice(labelled, _SAMPLED_IMAGES):
        sides.append(max(each.width, each.height))
        boxes.append(np.sqrt((each.boxes[:, 2:] - each.boxes[:, :2]).prod(1))[~each.crowd] / sides[-1])
    return int(np.median(sides)), float(np.median(np.concatenate(boxes)))


def _starts(
    choices: Choices, defaults: TrainOptions, own: StartingFile | None, note: Callable[[str], None]
) -> list[tuple[TrainOptions, StartingFile | None]]:
    """Each network with its start, the defaults first. One that the user did not name may be out of reach."""
    starts = []
    for options in sorted(choices.networks, key=lambda each: each is not defaults):
        try:
            starts.append((options, own if options is defaults else start_of(options)))
        except AroError as error:
            if not choices.are_usual:
                raise
            note(f"The search leaves out {options.network}. {str(error).splitlines()[0]}")
    return starts


def _limits(spec: RunSpec, choices: Choices, usual: "Speed | None") -> tuple[float, float, str]:
    """The most milliseconds and GFLOPs, and both in words."""
    if has_limit(spec):
        named = {"ms": spec.max_latency, "GFLOPs": spec.max_gflops}
        text = " and ".join(f"{most:g} {unit}" for unit, most in named.items() if most)
        return spec.max_latency or math.inf, spec.max_gflops or math.inf, text
    if not (choices.are_usual and usual):
        return math.inf, math.inf, "none, since the space lists its networks or sizes"
    text = f"{_USUAL_CAP * usual.gflops:.3g} GFLOPs, twice the defaults', which take {usual.ms:.0f} ms"
    return math.inf, _USUAL_CAP * usual.gflops, text


def _network(options: TrainOptions, start: StartingFile | None, speeds: "dict[int, Speed]") -> Network:
    gflops = {size: each.gflops for size, each in speeds.items()}
    ms = {size: each.ms for size, each in speeds.items()}
    key = start and content_key(WEIGHTS_FOLDER, start.data, start.suffix)
    names = options.model, str(options.backbone), options.network
    return Network(*names, gflops, ms, *_expected(options, gflops), key, start and start.revision)


def _expected(options: TrainOptions, gflops: dict[int, float]) -> tuple[Work, Shortfall]:
    """What the table says of the network. One that it lacks is expected to score as their mean."""
    networks, frozen = knowledge().networks, FROZEN in options.architecture.parts
    for each in networks:
        if (each.model, each.backbone, bool(each.work.frozen)) == (options.model, options.backbone, frozen):
            return each.work, each.shortfall
    usual, size = networks[0].work, max(gflops)
    forward = knowledge().seconds_per_gflop * gflops[size] * 1e6 / size**2
    trained = usual.trained + (0 if frozen else _PASSES_IN_TRAINING * forward)
    shortfall = Shortfall(*np.mean([msgspec.structs.astuple(each.shortfall) for each in networks], 0).tolist())
    return Work(usual.fixed, trained, forward if frozen else 0), shortfall


def _best_expected(levers: Levers) -> Regime:
    """The network and size that stand in for defaults which are over the limit."""
    _, most, epochs = levers.defaults
    regimes = [
        Regime(index, size, epochs)
        for index, network in enumerate(levers.networks)
        for size in network.gflops
        if size in levers.sizes and size <= most
    ]
    return regimes[score_belief(levers, []).mean(table_of(regimes)).argmax()]


def _refuse_idle(spec: RunSpec, options: TrainOptions, declared: set[str]) -> None:
    """Raises for a name in the space that none of the networks has."""
    lacking = [name for name in spec.space if name not in {*declared, *BuiltInTrainer.trial_options}]
    options.refuse_idle(lacking)
    refuse_unknown(lacking, declared, "hyperparameter")
