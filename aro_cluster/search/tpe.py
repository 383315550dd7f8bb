"""Optuna's TPE, with its default settings."""

from collections.abc import Iterator

import numpy as np
from numpy.random import Generator

from aro_cluster.search.history import Proposal
from aro_cluster.search.strategy import Situation


def tpe_search(situation: Situation, rng: Generator) -> Iterator[Proposal]:
    """Proposes what TPE asks for, in a study that is rebuilt from the history."""
    import optuna
    from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
    from optuna.trial import TrialState

    history = situation.history
    counts = {each.name: len(each.choices or ()) for each in history.space.parameters}
    distributions: dict[str, BaseDistribution] = {
        name: CategoricalDistribution(range(count)) if count else FloatDistribution(0, 1)
        for name, count in counts.items()
    }
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    sampler = optuna.samplers.TPESampler(seed=int(rng.integers(2**32)))
    study = optuna.create_study(direction="maximize", sampler=sampler)
    for row, (candidate, scores) in enumerate(zip(history.candidates, history.scores().tolist(), strict=True)):
        reached = {stage: score for stage, score in enumerate(scores) if np.isfinite(score)}
        final = reached.get(len(scores) - 1)
        ended = TrialState.PRUNED if final is None else TrialState.COMPLETE
        params = {
            name: min(int(unit * count), count - 1) if count else unit
            for (name, count), unit in zip(counts.items(), candidate.position, strict=True)
        }
        study.add_trial(
            optuna.trial.create_trial(
                state=TrialState.RUNNING if row in history.running else ended,
                value=final,
                params=params,
                distributions=distributions,
                intermediate_values=reached,
            )
        )
    while True:
        params = study.ask(distributions).params
        position = [(params[name] + 0.5) / count if count else params[name] for name, count in counts.items()]
        yield Proposal(np.array(position), "tpe")
