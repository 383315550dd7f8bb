"""The report's figures and tables."""

import shlex
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import spearmanr

from aro_cluster.results.conclusion import Conclusion
from aro_cluster.results.tables import trial_row
from aro_cluster.run.records import TrialEnded
from aro_cluster.run.replay import Run
from aro_cluster.search.staged.levers import LEVERS

_LEAST_FOR_IMPORTANCE, _TRIALS_PER_PARAMETER, _LEAST_EXPLAINED = 20, 2, 0.3
_LEAST_FOR_CORRELATION = 3
_PROBED_TRIALS = 200
_COLUMNS = ("trial", "status", "fitness", "map50", "map50_95", "epochs", "seconds", "move", "rabbit", "parent")
_HEADS = {"map50": "mAP50", "map50_95": "mAP50-95"}


class ClassScore(NamedTuple):
    name: str
    defaults: float
    winner: float


class Correlation(NamedTuple):
    what: str
    trials: int
    spearman: float


def as_text(value: object) -> str:
    return "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


def searched(run: Run) -> list[TrialEnded]:
    """The trials that have ended, without the proof's."""
    return [trial for trial in run.ended.values() if not run.is_proof(trial.trial)]


def commands(run: Run, training: str | None) -> list[str]:
    return [shlex.join(["aro", "export", run.store.location, "-o", "best.yaml"]), *filter(None, [training])]


def changes(run: Run, conclusion: Conclusion) -> list[tuple[str, Any, Any]]:
    """The name, default and recommended value of each hyperparameter that changed."""
    defaults = defaults_of(run)
    values = defaults if conclusion.trial is None else run.values(conclusion.trial)
    return [(name, defaults.get(name), value) for name, value in values.items() if value != defaults.get(name)]


def defaults_of(run: Run) -> dict[str, Any]:
    """The values that the result is compared with."""
    return run.values(run.baseline.trial) if run.baseline else run.defaults


def tuned(run: Run) -> list[TrialEnded]:
    """The complete trials that differ in their hyperparameters alone, the best first."""
    return [trial for trial in run.ranking if trial.trial in run.search.history.rows]


def importance(run: Run) -> dict[str, float]:
    """Each hyperparameter's share of how far the search's model moves when its values are shuffled.

    Empty unless the trials are many enough, and the model can forecast those that it is not shown.
    """
    search = run.search
    least = max(_LEAST_FOR_IMPORTANCE, _TRIALS_PER_PARAMETER * len(search.space))
    sound = [trial for trial in searched(run) if not trial.broke and trial.trial in search.history.rows]
    if len(sound) < least or search.explained() < _LEAST_EXPLAINED:
        return {}
    rng = np.random.default_rng(0)
    positions = rng.choice(search.history.positions(), _PROBED_TRIALS)
    variants = np.repeat(positions[None], len(search.space) + 1, 0)
    for axis in range(len(search.space)):
        variants[axis + 1, :, axis] = rng.permutation(positions[:, axis])
    usual, *shuffled = search.expected(np.concatenate(variants)).reshape(len(variants), -1)
    effects = np.square(shuffled - usual).mean(1)
    shares = zip((each.name for each in search.space.parameters), effects / (effects.sum() or 1), strict=True)
    return dict(sorted(shares, key=lambda item: -item[1]))


def compared(run: Run, conclusion: Conclusion) -> tuple[list[int], list[int]]:
    """The trainings that stand for the defaults and for the recommended settings: the fresh ones, if any."""
    if conclusion.fresh_runs:
        return conclusion.defaults_runs, conclusion.fresh_runs
    return [run.baseline.trial] if run.baseline else [], [] if conclusion.trial is None else [conclusion.trial]


def classes(run: Run, conclusion: Conclusion) -> list[ClassScore]:
    """Each class's AP: the mean over the fresh runs, or without a proof from the search's own two trials."""
    tables = [[run.ended[trial].by_class for trial in arm] for arm in compared(run, conclusion)]
    if not all(table and all(table) for table in tables):
        return []
    columns = zip(
        run.shards.manifest.summary.classes, *(zip(*table, strict=True) for table in tables), strict=False
    )
    return [ClassScore(name, fmean(ours), fmean(theirs)) for name, ours, theirs in columns if None not in ours]


def correlations(run: Run) -> list[Correlation]:
    """How well short trainings ranked long ones."""
    spec, epochs = run.spec, run.search.epochs
    curves = [[point["fitness"] for point in trial.curve] for trial in tuned(run) if len(trial.curve) == epochs]
    pairs: dict[str, Sequence[tuple[Any, Any]]] = {
        f"Epoch {epoch} against epoch {epochs}, in complete trials": [
            (each[epoch - 1], each[-1]) for each in curves
        ]
        for epoch in run.search.stop_epochs or filter(None, [epochs // 2])
    }
    if spec.proof_epochs != spec.epochs and (verdict := run.search.verdict()):
        pairs[f"Trials of {spec.epochs} epochs against their fresh runs of {spec.proof_epochs}"] = [
            (run.ended[trial].fitness, arm.fitness)
            for trial, arm in verdict.arms.items()
            if arm.scores and trial in run.ended and run.ended[trial].fitness is not None
        ]
    return [
        Correlation(what, len(each), float(spearmanr(each).statistic))
        for what, each in pairs.items()
        if len(each) >= _LEAST_FOR_CORRELATION and (np.min(each, 0) < np.max(each, 0)).all()
    ]


def moves(run: Run) -> dict[str, float]:
    """The shares of detours and of hiding, among the rabbits' moves."""
    counts = Counter(each.move for each in run.search.history.candidates)
    total = counts["detour"] + counts["hide"]
    return {move: counts[move] / total for move in ("detour", "hide")} if total else {}


def table(run: Run) -> tuple[list[str], list[list[Any]]]:
    heads = {name: _HEADS.get(name, name) for name in _COLUMNS}
    if run.staged:
        heads |= {f"hp.{name}": name for name in LEVERS if name not in heads} | {"ms": "ms"}
    if run.search.history.rows or not run.staged:
        heads |= {f"hp.{each.name}": each.name for each in run.search.space.parameters}
    rows = [trial_row(run, trial) | {"seconds": round(trial.seconds)} for _, trial in sorted(run.ended.items())]
    return list(heads.values()), [[row.get(name) for name in heads] for row in rows]
