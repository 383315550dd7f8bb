"""One tuner on one task, and the file that keeps the peers' results."""

import json
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from tuners.clock import simulate
from tuners.ours import VARIANTS, Ours
from tuners.peers import answers, peer_named
from tuners.problems import SUITES, Problem, problem_of

Answers = list[tuple[float, float]]
"""Trainings spent, and the regret from then on."""

_problem_of = cache(problem_of)


class Match(NamedTuple):
    tuner: str
    suite: str
    task: int
    workers: int
    budget: int
    seed: int

    def problem(self, lcbench: Path) -> Problem:
        return _problem_of(self.suite, self.task, lcbench)

    @property
    def noise_seed(self) -> list[int]:
        return [SUITES.index(self.suite), self.task, self.seed]

    @property
    def tuner_seed(self) -> int:
        return 1000 * self.seed + self.task


def play(match: Match, lcbench: Path) -> Answers:
    """Runs one tuner on one task. Ours knows its budget, so it answers only at the end."""
    problem = match.problem(lcbench)
    if match.tuner in VARIANTS:
        ours = Ours(problem, match.budget, match.tuner_seed, **VARIANTS[match.tuner])
        trials = simulate(ours, problem, match.workers, match.noise_seed)
        return [(match.budget, problem.regret(trials[ours.answer()].values))]
    tuner = peer_named(match.tuner, problem, match.budget, match.tuner_seed)
    return answers(simulate(tuner, problem, match.workers, match.noise_seed), problem)


class PeerCache:
    """The peers' results, kept until a peer's version changes. Delete it after changing a problem or the clock."""

    def __init__(self, file: Path) -> None:
        self._file = file
        rows = map(json.loads, file.read_text().splitlines() if file.exists() else [])
        self._known = {(Match(*match), release): found for match, release, found in rows}

    def get(self, match: Match) -> Answers | None:
        return self._known.get((match, _release(match.tuner)))

    def add(self, match: Match, found: Answers) -> None:
        self._known[match, _release(match.tuner)] = found
        with self._file.open("a") as file:
            print(json.dumps([match, _release(match.tuner), found], separators=(",", ":")), file=file)


@cache
def _release(tuner: str) -> str:
    return version("ultralytics-opencv-headless" if tuner == "ultralytics" else "optuna")
