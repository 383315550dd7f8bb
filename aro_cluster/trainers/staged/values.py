"""The hyperparameters of a staged search's trainings: the recipe's, those to tune, and tuned ones made larger."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from aro_cluster.run.spec import RunSpec
from aro_cluster.search.space import Parameter, Space
from aro_cluster.search.staged.levers import Levers, Regime
from aro_cluster.search.staged.stages import Setup, Values
from aro_cluster.search.stopping import stop_epochs_for
from aro_cluster.trainers.built_in import detector_space
from aro_cluster.trainers.space import SpaceAndDefaults
from aro_cluster.trainers.staged.knowledge import knowledge
from aro_datasets.schema import Summary
from aro_detector.config.hyperparameters import AUGMENTATION
from aro_detector.data.views import new_views

_LEAST_AXES, _TRIALS_PER_AXIS = 4, 4
_LEAST_FOR_AUGMENTATION = 0.5
"""In trials under this share of the final length, augmentation would seem only to cost."""
_BATCHES = (8, 16, 32)


class StagedValues:
    """Gives a regime its values, within the spec's space."""

    def __init__(self, spec: RunSpec, levers: Levers, summary: Summary) -> None:
        self._spec, self._levers, self._splits = spec, levers, summary.splits
        self._fresh: dict[int, float] = {}

    def space(self, regime: Regime) -> SpaceAndDefaults:
        """All that could be tuned in the regime, and the whole values of an untuned training."""
        levers = self._levers.values_of(regime)
        parameters, defaults = detector_space(self._spec, self._splits["train"].images, levers)
        if "batch" not in self._spec.space:
            parameters.append(Parameter("batch", choices=tuple(sorted({*_BATCHES, defaults["batch"]}))))
        return parameters, levers | defaults

    def untuned(self, regime: Regime) -> Values:
        return self.space(regime)[1]

    def setup(self, regime: Regime, trials: int, final_epochs: int, earlier: Sequence[Values]) -> Setup:
        """Tunes what the spec names, and as many of the axes that matter as so many trials can move."""
        parameters, defaults = self.space(regime)
        named = {*self._spec.space, *(name for each in parameters if each.when for name, _ in each.when.needs)}
        left_out = set() if regime.epochs >= _LEAST_FOR_AUGMENTATION * final_epochs else AUGMENTATION
        by_name = {each.name: each for each in parameters if each.name not in left_out}
        ranked = [name for name in dict.fromkeys([*knowledge().axes, *by_name]) if name in by_name]
        chosen = named | set(ranked[: max(_LEAST_AXES, trials // _TRIALS_PER_AXIS)])
        parameters = [each for each in parameters if each.name in chosen]
        start = {each.name: defaults[each.name] for each in parameters}
        openings = [start]
        openings += [{each.name: each.nearest((start | old)[each.name]) for each in parameters} for old in earlier]
        openings += [
            {each.name: moved(each, start[each.name], moves.get(each.name, 0)) for each in parameters}
            for moves in knowledge().openings
        ]
        distinct = {repr(each): each for each in map(Space(parameters).settled, openings)}
        stop_epochs = stop_epochs_for(regime.epochs) if self._spec.stops_early else ()
        return Setup(parameters, defaults, list(distinct.values()), stop_epochs)

    def promoted(self, tuned: Mapping[str, Any], setup: Setup, regime: Regime) -> Values:
        """Tuned values for a larger regime. Where the recipe changes with the length, they change with it."""
        parameters, values = self.space(regime)
        for each in parameters:
            before, now, found = setup.defaults[each.name], values[each.name], tuned[each.name]
            if found != before:
                follows = now != before and not each.choices
                shift = each.encode(now) - each.encode(each.nearest(before)) if follows else 0
                values[each.name] = moved(each, found, shift)
        return Space(parameters).settled(values)

    def frozen_share(self, epochs: int) -> float:
        """How often a CPU runs a frozen backbone, for each training image and epoch."""
        if epochs not in self._fresh:
            frozen = [index for index, each in enumerate(self._levers.networks) if each.work.frozen]
            values = self.untuned(Regime(frozen[0], self._levers.defaults.imgsz, epochs)) if frozen else {}
            scored_once = self._splits["val"].images / self._splits["train"].images
            self._fresh[epochs] = (sum(new_views(values.get("reuse", 1), epochs)) + scored_once) / epochs
        return self._fresh[epochs]


def moved(parameter: Parameter, value: Any, share: float) -> Any:
    """The value, moved by a share of the parameter's range."""
    if math.isclose(share, 0) or parameter.choices:
        return value
    return parameter.decode(parameter.encode(parameter.nearest(value)) + share)
