"""The product's staged search on a recorded task, through its real coordinator and with a made-up clock."""

import sys
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from table.learn import learned
from table.rows import MOVED, Axis, axes_of

from aro_cluster.results.conclusion import conclusion_of
from aro_datasets.dataset.shards import open_dataset
from aro_datasets.synthetic import generate
from aro_detector.config.settings import TrainOptions
from tuners.problems import EPOCHS, Values
from tuners.recorded import Recorded, surface

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from staged_world import World

_TRAINERS = "aro_cluster.trainers.staged"


@cache
def _axes(model: str, backbone: str, epochs: int, images: int) -> dict[str, Axis]:
    return axes_of(TrainOptions(model=model, backbone=backbone, epochs=epochs), images)


class _RecordedWorld(World):
    def __init__(self, problem: Recorded) -> None:
        super().__init__()
        self._problem = problem

    def setting(self, values: Values) -> Values:
        """A trial's values, as the problem names them."""
        network = values["model"], values["backbone"]
        axes = _axes(*network, values["epochs"], self._problem.images)
        moves = {name: axes[name].move_to(values[name]) if name in axes else 0 for name in MOVED}
        return {**values, **moves, "network": self._problem.networks.index(network)}

    def pace(self, values: Values) -> float:
        return self._problem.seconds(self.setting(values)) / values["epochs"]

    def curve(self, values: Values, rng: np.random.Generator) -> list[float]:
        reports = np.ceil(np.arange(1, values["epochs"] + 1) * EPOCHS / values["epochs"]).astype(int)
        return self._problem.train(self.setting(values), rng)[reports - 1].tolist()


def staged_answer(problem: Recorded, budget: int, seed: int) -> Values:
    """What `aro search --time` exports, given the time of so many trainings of the defaults in one slot.

    Its prior has not seen the dataset. That time includes the final trainings and the proof.
    """
    known = learned([each for each in surface().rows if each.setting.data != problem.data])
    with tempfile.TemporaryDirectory() as scratch, pytest.MonkeyPatch.context() as patch:
        world = _RecordedWorld(problem).install(patch)
        for module in ("levers", "values"):
            patch.setattr(f"{_TRAINERS}.{module}.knowledge", lambda: known)
        patch.setattr(f"{_TRAINERS}.choices.SEARCHED_NETWORKS", problem.networks)
        patch.setattr(f"{_TRAINERS}.levers._usual_sides", lambda dataset: (problem.sizes.high, problem.box_side))
        generate(images := Path(scratch, "images"), problem.images, 8, size=32)  # The recipe counts them.
        space = {each.name: {"low": each.low, "high": each.high} for each in (problem.sizes, problem.lengths)}
        time = f"{budget * problem.seconds(problem.defaults):.0f}s"
        run = world.create(open_dataset(str(images)), Path(scratch, "run"), space=space, time=time, seed=seed)
        return world.setting(world.play(run).values(conclusion_of(run).exported_trial))
