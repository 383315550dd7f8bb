"""The suite that is built from the table of real trainings. Each dataset is a task."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from functools import cache

import msgspec
import numpy as np
from table.learn import fit_work, scale_rows, with_starts
from table.rows import DATASETS, MOVED, REACH, Setting, read_table
from table.surface import Surface

from aro_cluster.search.space import Parameter, Space
from aro_detector.config.recipes import SEARCHED_NETWORKS
from aro_detector.config.settings import TrainOptions
from tuners.problems import EPOCHS, Problem, Values

_LEAST_ROWS = 4
"""A network with fewer trainings is left out."""


@cache
def surface() -> Surface:
    return Surface(with_starts(read_table()))


def table_digest() -> str:
    return hashlib.sha256(msgspec.json.encode(surface().rows)).hexdigest()[:12]


class Recorded(Problem):
    """The networks, sizes, lengths and hyperparameters that the table spans. A trial costs what its work does.

    The defaults are `aro train`'s, or the nearest. Hyperparameters are moves from the recipe, so that a peer keeps
    the recipe's benefit at any length. A training of any length reports `EPOCHS` times.
    """

    def __init__(self, task: int) -> None:
        self.data, rows = DATASETS[task], scale_rows(surface().rows)
        counts, self._work = Counter(each.setting.network for each in rows), fit_work(rows)
        self.networks = [each for each in SEARCHED_NETWORKS if counts[each] >= _LEAST_ROWS and each in self._work]
        own = [each for each in rows if each.setting.data == self.data]
        self.images, self.box_side, usual = own[0].images, own[0].box_side, TrainOptions()
        sizes, lengths = [each.setting.imgsz for each in own], [each.setting.epochs for each in own]
        self.sizes = Parameter("imgsz", min(sizes), max(sizes), log=True, integer=True)
        self.lengths = Parameter("epochs", min(lengths), max(lengths), log=True, integer=True)
        network = Parameter("network", choices=tuple(range(len(self.networks))))
        self.space = Space(
            [network, self.sizes, self.lengths, *(Parameter(each, -REACH, REACH) for each in MOVED)]
        )
        imgsz, epochs = self.sizes.nearest(usual.imgsz), self.lengths.nearest(usual.epochs)
        self.defaults = {"network": 0, "imgsz": imgsz, "epochs": epochs} | dict.fromkeys(MOVED, 0.0)

    def scores(self, settings: Sequence[Values], epochs: np.ndarray) -> np.ndarray:
        trainings = list(map(self._setting, settings))
        finals = surface().fitness(trainings)[:, None]
        if epochs.tolist() == [EPOCHS]:
            return finals
        return finals * [surface().course(each, epochs / EPOCHS) for each in trainings]

    def cost(self, values: Values) -> float:
        return self.seconds(values) / self.seconds(self.defaults)

    def seconds(self, values: Values) -> float:
        """Of a whole training on one core that keeps no features."""
        work = self._work[self.networks[values["network"]]]
        of_image = work.fixed + (work.trained + work.frozen) * values["imgsz"] ** 2 / 1e6
        return values["epochs"] * self.images * of_image

    def _setting(self, values: Values) -> Setting:
        moves = {name: values[name] for name in MOVED}
        return Setting(
            self.data, *self.networks[values["network"]], values["imgsz"], values["epochs"], moves=moves
        )
