"""Families of learning curves. A task's number fixes it."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from aro_cluster.search.space import Parameter, Space

EPOCHS = 52
TASKS = {"design": range(12), "report": range(12, 20)}
"""Task numbers, by their use. The search's constants were chosen on the first. Later tasks are untouched."""

_TRIAL_NOISE, _EPOCH_NOISE = 0.03, 0.02
_ALL_EPOCHS = np.arange(1, EPOCHS + 1)

Values = Mapping[str, Any]


class Problem(ABC):
    space: Space
    defaults: dict[str, Any]

    @abstractmethod
    def scores(self, settings: Sequence[Values], epochs: np.ndarray) -> np.ndarray:
        """The scores without noise: a row for each setting and a column for each epoch."""

    def cost(self, values: Values) -> float:
        """Of a whole training, in trainings of the defaults."""
        return 1

    def train(self, values: Values, rng: np.random.Generator) -> np.ndarray:
        best, median = self._best_and_median
        noise = rng.normal(0, _TRIAL_NOISE) + rng.normal(0, _EPOCH_NOISE, EPOCHS)
        return self.scores([values], _ALL_EPOCHS)[0] + (best - median) * noise

    def regret(self, values: Values) -> float:
        """How far a setting is from the best: 0 for the best, and 100 for the median random one."""
        best, median = self._best_and_median
        return float(100 * (best - self.scores([values], _ALL_EPOCHS[-1:])[0, 0]) / (best - median))

    def _positions(self, settings: Sequence[Values]) -> np.ndarray:
        return np.array([list(self.space.encode_known(values).values()) for values in settings])

    def _finals(self, positions: np.ndarray) -> np.ndarray:
        return self.scores([self.space.decode(each) for each in positions], _ALL_EPOCHS[-1:])[:, 0]

    @cached_property
    def _best_and_median(self) -> tuple[float, float]:
        rng = np.random.default_rng(0)
        positions = rng.random((2048, len(self.space)))
        finals = self._finals(positions)
        return self._best(positions, finals, rng), float(np.median(finals))

    def _best(self, positions: np.ndarray, finals: np.ndarray, rng: np.random.Generator) -> float:
        for step in np.geomspace(0.3, 0.01, 20):
            elite = np.argsort(-finals)[:16]
            near = positions[elite].repeat(16, 0) + rng.normal(0, step, (256, len(self.space)))
            positions = np.vstack([positions[elite], near.clip(0, 1)])
            finals = self._finals(positions)
        return float(finals.max())


class LCBench(Problem):
    """Real networks' curves, through YAHPO Gym's surrogate. Most optima lie on a bound."""

    _INPUTS = ("batch_size", "learning_rate", "momentum", "weight_decay", "num_layers", "max_units", "max_dropout")

    def __init__(self, task: int, folder: Path) -> None:
        import onnxruntime

        declared = {
            each["name"]: each
            for each in json.loads((folder / "config_space.json").read_text())["hyperparameters"]
        }
        name = declared["OpenML_task_id"]["choices"][task]
        self._code = json.loads((folder / "encoding.json").read_text())["OpenML_task_id"][name]
        inputs = [declared[name] for name in self._INPUTS]
        self.space = Space(
            Parameter(each["name"], each["lower"], each["upper"], each["log"], each["type"] == "uniform_int")
            for each in inputs
        )
        self.defaults = {each["name"]: each["default"] for each in inputs}
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        self._model = onnxruntime.InferenceSession(folder / "model.onnx", options)

    def scores(self, settings: Sequence[Values], epochs: np.ndarray) -> np.ndarray:
        rows = np.float32([[epoch, *map(values.get, self._INPUTS)] for values in settings for epoch in epochs])
        outputs = self._model.run(None, {"x_cat": np.full((len(rows), 1), self._code, np.int32), "x_cont": rows})
        return outputs[0][:, 1].reshape(len(settings), -1).astype(float)


class LCBenchInside(LCBench):
    """LCBench with its optima inside: each axis is reflected for a quarter of its length beyond both bounds."""

    def scores(self, settings: Sequence[Values], epochs: np.ndarray) -> np.ndarray:
        mirrored = 1 - abs(1 - abs(1.5 * self._positions(settings) - 0.25))
        return super().scores([self.space.decode(each) for each in mirrored], epochs)


def _rising(final: np.ndarray, pace: np.ndarray, epochs: np.ndarray) -> np.ndarray:
    return final[:, None] * np.expm1(-epochs / pace[:, None]) / np.expm1(-EPOCHS / pace[:, None])


class _Generated(Problem):
    def _best(self, positions: np.ndarray, finals: np.ndarray, rng: np.random.Generator) -> float:
        return 0.6


class Synthetic(_Generated):
    """Generated curves, in which six of 20 axes matter much, and the early leaders are not the winners."""

    _WEIGHTS = np.array([4, 2, 2, 1.5, 1, 1] + [0.05] * 14)

    def __init__(self, task: int) -> None:
        rng = np.random.default_rng([1, task])
        self.space = Space(Parameter(f"x{axis}") for axis in range(20))
        self._optimum = rng.uniform(0.1, 0.9, 20)
        offset = rng.uniform(0.1, 0.3, 20) * rng.choice([-1, 1], 20)
        inside = abs(self._optimum + offset - 0.5) <= 0.5
        self.defaults = self.space.decode(self._optimum + np.where(inside, offset, -offset))

    def scores(self, settings: Sequence[Values], epochs: np.ndarray) -> np.ndarray:
        z = self._positions(settings) - self._optimum
        cos, sin = math.cos(math.pi / 6), math.sin(math.pi / 6)
        z[:, :2] = z[:, :2] @ [[cos, sin], [-sin, cos]]
        q = z**2 @ self._WEIGHTS
        return _rising(0.6 - 0.25 * q / (1 + q), 6 * np.exp(z[:, :4] @ [-0.6, 0, 0.4, 0.4]), epochs)


class Mixed(_Generated):
    """Four choices, four integers and four numbers.

    The best rate depends on the optimiser and the batch, too high a rate is a cliff, and the default choices
    are drawn at random. Deep and regularised settings start slowly.
    """

    space = Space(
        [
            Parameter("rate", 1e-5, 1, log=True),
            Parameter("decay", 1e-6, 0.1, log=True),
            Parameter("dropout"),
            Parameter("smoothing", 0, 0.3),
            Parameter("batch", 4, 256, log=True, integer=True),
            Parameter("depth", 1, 8, integer=True),
            Parameter("heads", 1, 4, integer=True),
            Parameter("warmup", 0, 10, integer=True),
            Parameter("optimizer", choices=("a", "b", "c")),
            Parameter("activation", choices=("a", "b", "c", "d", "e")),
            Parameter("schedule", choices=("a", "b", "c", "d")),
            Parameter("norm", choices=("a", "b")),
        ]
    )

    def __init__(self, task: int) -> None:
        rng = np.random.default_rng([2, task])
        self._optimum = self._positions([self.space.decode(rng.uniform(0.2, 0.8, 12))])[0, :8]
        self._rate_shifts = rng.permutation([-0.15, 0, 0.15])
        self._penalties = [
            rng.permutation(np.linspace(0, worst, len(each.choices)))
            for each, worst in zip(self.space.parameters[8:], (0.4, 0.3, 0.15, 0.1), strict=True)
        ]
        near = (self._optimum + rng.uniform(-0.3, 0.3, 8) - 0.1 * np.eye(8)[0]).clip(0, 1)
        self.defaults = self.space.decode([*near, *rng.random(4)])

    def scores(self, settings: Sequence[Values], epochs: np.ndarray) -> np.ndarray:
        positions = self._positions(settings)
        chosen = (positions[:, 8:] * [len(each) for each in self._penalties]).astype(int).T
        z = positions[:, :8] - self._optimum
        z[:, 0] -= self._rate_shifts[chosen[0]] + 0.3 * z[:, 4]
        q = abs(z) ** 1.5 @ [3, 0.5, 1, 0.05, 0.5, 1, 0.3, 0.05] + sum(map(np.take, self._penalties, chosen))
        final = (0.6 - 0.3 * q / (1 + q)) * np.where(z[:, 0] > 0.3, 0.2, 1)
        return _rising(final, 8 * np.exp(-1.0 * z[:, 0] + 0.6 * z[:, 2] + 0.6 * z[:, 5]), epochs)


SIMULATED = ("lcbench", "lcbench-inside", "synthetic", "mixed")
RECORDED = "recorded"
SUITES = (*SIMULATED, RECORDED)


def simulated_problem(suite: str, task: int, lcbench: Path) -> Problem:
    if suite.startswith("lcbench"):
        return (LCBench if suite == "lcbench" else LCBenchInside)(task, lcbench)
    return (Synthetic if suite == "synthetic" else Mixed)(task)
