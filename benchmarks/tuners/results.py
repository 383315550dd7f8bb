"""One tuner on one task, and the file that keeps the peers' results."""

import json
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from tuners.clock import simulate
from tuners.ours import VARIANTS, Ours
from tuners.peers import answers, peer_named
from tuners.problems import RECORDED, SUITES, Problem, simulated_problem
from tuners.recorded import Recorded, table_digest
from tuners.staged import staged_answer

Answers = list[tuple[float, float]]
"""Trainings spent, and the regret from then on."""


_version = cache(version)


@cache
def _problem_of(suite: str, task: int, lcbench: Path) -> Problem:
    return Recorded(task) if suite == RECORDED else simulated_problem(suite, task, lcbench)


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
    if match.tuner in VARIANTS and isinstance(problem, Recorded):
        return [(match.budget, problem.regret(staged_answer(problem, match.budget, match.tuner_seed)))]
    if match.tuner in VARIANTS:
        ours = Ours(problem, match.budget, match.tuner_seed, **VARIANTS[match.tuner])
        trials = simulate(ours, problem, match.workers, match.noise_seed)
        return [(match.budget, problem.regret(trials[ours.answer()].values))]
    tuner = peer_named(match.tuner, problem, match.budget, match.tuner_seed)
    return answers(simulate(tuner, problem, match.workers, match.noise_seed), problem)


class PeerCache:
    """The peers' results, until a peer or the table changes. Delete it after changing a problem or the clock."""

    def __init__(self, file: Path) -> None:
        self._file = file
        rows = map(json.loads, file.read_text().splitlines() if file.exists() else [])
        self._known = {(Match(*match), release): found for match, release, found in rows}

    def get(self, match: Match) -> Answers | None:
        return self._known.get((match, _release(match)))

    def add(self, match: Match, found: Answers) -> None:
        self._known[match, _release(match)] = found
        with self._file.open("a") as file:
            print(json.dumps([match, _release(match), found], separators=(",", ":")), file=file)


def _release(match: Match) -> str:
    release = _version("ultralytics-opencv-headless" if match.tuner == "ultralytics" else "optuna")
    return f"{release}, table {table_digest()}" if match.suite == RECORDED else release
