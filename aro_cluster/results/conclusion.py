"""Which settings a run recommends, and how far that is shown."""

import math
from collections.abc import Sequence
from statistics import mean

import msgspec

from aro_cluster.run.replay import Run
from aro_cluster.search.gain import Gain
from aro_cluster.search.proof import CONFIDENCE, Arm, Outcome, Verdict
from aro_cluster.search.staged.search import OWN_MOVES

_EARLY_SHARE, _TOLERATED_FALL = 0.7, 0.1
_LUCK = "Each score is one seed's, and the best of many is partly luck."
_DECIMALS, _MOST_DECIMALS, _LONGEST_IN_FULL = 4, 12, 1e9


class Conclusion(msgspec.Struct, frozen=True):
    """The recommended settings, and the evidence for them."""

    outcome: Outcome
    trial: int | None
    """The search's trial whose settings are recommended."""
    summary: str
    gain: Gain | None = None
    fresh_runs: list[int] = []
    """The complete trainings of those settings in all proofs. The latest proof's come first."""
    test: dict[str, dict[str, float]] = {}
    """The fresh runs' mean scores on the test split, for `defaults` and `winner`."""
    warning: str | None = None
    fitness: float | None = None
    """Of the recommended settings: the mean of their fresh runs, or without any the trial's own."""
    defaults_runs: list[int] = []
    """The defaults' complete fresh runs, and last their trial in the search, if that counts."""
    defaults_were_cut: bool = False
    """Whether the gain is over a smaller or shorter training than `aro train` would run."""

    @property
    def exported_trial(self) -> int | None:
        """The training that the export repeats."""
        return (*self.fresh_runs, self.trial)[0]


def conclusion_of(run: Run) -> Conclusion:
    """What the run recommends. A gain is judged only by the fresh runs of the proofs that have ended."""
    search = run.course
    verdict = search.verdict()
    # A staged search's defaults may be cut, and must not win because a final training was lost.
    if not verdict or (run.staged and verdict.outcome == "defaults" and not verdict.gain):
        return _without_verdict(run)
    defaults, winner = next(iter(verdict.arms.values())), verdict.arms[verdict.winner]
    length = "" if run.staged else f" at {run.spec.proof_epochs} epochs"
    summary, last = _summary(verdict, length), search.proofs[verdict.looks - 1]
    if run.staged:
        summary += _what_was_compared(run, defaults.trial, winner.trial)
    if max(trial for trial in run.started if not run.is_proof(trial)) > min(last.scores):
        summary += f" Trials after {max(last.scores)} are unconfirmed."
    tested = {"defaults": defaults, "winner": winner}
    return Conclusion(
        verdict.outcome,
        verdict.winner,
        summary,
        verdict.gain,
        fresh_runs=list(winner.scores),
        test={name: scores for name, arm in tested.items() if (scores := _test_scores(run, arm))},
        warning=_early_peak(run, list(winner.scores)),
        fitness=winner.fitness,
        defaults_runs=list(defaults.scores),
        defaults_were_cut=bool(run.levers and run.regime(defaults.trial) != run.levers.defaults),
    )


def weights_to_keep(run: Run) -> set[int]:
    """The trials whose weights are kept: the best, the exported one, and those that a proof may yet choose."""
    proofs, verdict = run.course.proofs, run.course.verdict()
    undecided = [trial for proof in proofs[len(proofs[-1].ended) if proofs else 0 :] for trial in proof.scores]
    finalists = list(verdict.arms.values())[1:] if verdict else []
    rivals = [next(iter(arm.scores)) for arm in finalists if not arm.out]
    chosen = (best.trial if (best := run.best) else None, conclusion_of(run).exported_trial)
    if run.staged and run.baseline:  # They may yet be the result, without a further training.
        rivals.append(run.baseline.trial)
    if run.staged and run.complete:
        rivals.append(_best_training(run))
    return {*undecided, *rivals, *(trial for trial in chosen if trial is not None)}


def mean_curve(run: Run, trials: Sequence[int]) -> list[float]:
    curves = [[point["fitness"] for point in run.ended[trial].curve] for trial in trials]
    return list(map(mean, zip(*curves, strict=False)))


def figure(score: float, gain: Gain | None = None, sign: str = "") -> str:
    """A score as text, with enough decimals to show the gain's interval."""
    if abs(score) >= _LONGEST_IN_FULL:
        return f"{score:{sign}.4g}"
    detail = gain and (abs(gain.gain) if gain.high is None else gain.high - gain.gain)
    decimals = math.ceil(-math.log10(min(detail, 1))) if detail else 0
    return f"{score:{sign}.{min(max(decimals, _DECIMALS), _MOST_DECIMALS)}f}"


def interval(gain: Gain) -> str:
    if gain.low is None or gain.high is None:
        return "no interval"
    return f"{CONFIDENCE:.0%} interval {figure(gain.low, gain, '+')} to {figure(gain.high, gain, '+')}"


def _what_was_compared(run: Run, defaults: int, winner: int) -> str:
    """Names a staged search's result, and says if the defaults were not trained as `aro train` would."""
    levers = run.levers
    assert levers
    theirs, ours = (run.regime(trial) for trial in (defaults, winner))
    text = f" The result is {levers.described(ours)}."
    if ours.epochs < levers.epochs[0]:
        text += f" It trained more slowly than forecast, so {levers.epochs[0]} epochs did not fit in the time."
    if levers.defaults_are_limited:
        text += " The usual defaults are outside the limit or the space, so the nearest stand in for them."
    if theirs != levers.defaults:
        return text + (
            f" The defaults were cut to {levers.described(theirs)}: {levers.defaults.epochs} epochs at "
            f"{levers.defaults.imgsz} px would have taken too much of the search."
        )
    return f"{text} The defaults are {levers.described(theirs)}."


def _best_training(run: Run) -> int:
    """Of a staged search, if possible with a size and length that the result may have."""
    levers, best = run.levers, run.best
    assert levers
    kept = [each for each in run.complete if each is best or run.started[each.trial].candidate.move in OWN_MOVES]
    fits = {each.trial: levers.may_be_result(run.regime(each.trial)) for each in kept}
    return max(kept, key=lambda each: (fits[each.trial], each.fitness)).trial


def _without_verdict(run: Run) -> Conclusion:
    search = run.course
    if not search.finished:
        reason = "the search has not finished"
    elif search.proofs:
        reason = "too few of the fresh runs completed"
    elif run.search.next_proof:
        reason = "no trial of other settings than the defaults completed"
    else:
        reason = "the budget or the time was too small for fresh runs"
    summary = f"Unconfirmed: {reason}. {_LUCK}"
    left = search.not_out(each.trial for each in run.ranking)
    if run.levers and left:
        left = [_best_training(run)]
        summary += f" The best training is {run.levers.described(run.regime(left[0]))}."
    if not left:
        return Conclusion("unconfirmed", None, summary)
    return Conclusion(
        "unconfirmed", left[0], summary, warning=_early_peak(run, left[:1]), fitness=run.ended[left[0]].fitness
    )


def _early_peak(run: Run, trials: list[int]) -> str | None:
    """A warning, if the trials' fitness fell well below an early peak."""
    curve = mean_curve(run, trials)
    peak = curve.index(top := max(curve)) + 1
    if peak > _EARLY_SHARE * len(curve) or curve[-1] >= top - _TOLERATED_FALL * abs(top):
        return None
    return (
        f"These settings peak early: fitness {figure(top)} at epoch {peak}, and {figure(curve[-1])} at "
        f"{len(curve)}. A longer training may do worse."
    )


def _summary(verdict: Verdict, length: str) -> str:
    defaults, *finalists = verdict.arms.values()
    winner = verdict.arms[verdict.winner]
    alone = f"fitness {figure(winner.fitness)} on {_runs(winner)}{length}"
    if verdict.gain:
        finding = _comparison(verdict, verdict.gain, length)
    elif verdict.outcome == "defaults":
        finding = f"Use the defaults: no finalist is left. They have {alone}."
    elif defaults.scores and not defaults.failed:
        finding = f"Unconfirmed: there was no room to measure the noise. Trial {winner.trial} has {alone}."
    else:
        finding = f"Unconfirmed: too few of the defaults' fresh runs completed. Trial {winner.trial} has {alone}."
    notes = [f"The defaults failed or diverged on {_seeds(defaults.failed)}."] if defaults.failed else []
    notes += [
        f"Trial {arm.trial} is out: it failed or diverged on {_seeds(arm.failed)}."
        for arm in finalists
        if arm.failed
    ]
    return " ".join([finding, *notes])


def _comparison(verdict: Verdict, gain: Gain, length: str) -> str:
    defaults, *finalists = verdict.arms.values()
    finding = {
        "better": f"Trial {gain.finalist} beats the defaults",
        "within noise": f"The gain of trial {gain.finalist} is within the noise",
        "defaults": f"Use the defaults: trial {gain.finalist}, the best finalist, did no better",
    }[verdict.outcome]
    ours, theirs = len(verdict.arms[gain.finalist].scores), len(defaults.scores)
    runs = f"{_seeds(ours)} each" if ours == theirs else f"{_seeds(ours)} against {theirs}"
    if defaults.known:
        runs = f"{_seeds(ours)} against {_runs(defaults)}"
    if gain.low is None:
        scope = "The scores did not change with the seed. If the training is random, it must use the trial's seed"
    else:
        scope = "The interval covers seed noise on this validation split only"
        scope += f", and allows for picking among {len(finalists)} finalists" if len(finalists) > 1 else ""
        scope += ", and takes the one seed to be as noisy as the defaults'" if ours == len(finalists) == 1 else ""
    pooled = f" The runs of {verdict.looks} proofs count together." if verdict.looks > 1 else ""
    return (
        f"{finding}. Gain {figure(gain.gain, gain, '+')} ({interval(gain)}): fitness {figure(gain.fitness, gain)} "
        f"against {figure(gain.defaults_fitness, gain)}, on {runs}{length}. {scope}.{pooled}"
    )


def _runs(arm: Arm) -> str:
    fresh, known = len(arm.scores) - len(arm.known), len(arm.known)
    earlier = f"{known} earlier trials" if known > 1 else "the defaults' own trial"
    return " and ".join([_seeds(fresh)] * bool(fresh) + [earlier] * bool(known))


def _seeds(count: int) -> str:
    return f"{count} fresh seed{'s' * (count != 1)}"


def _test_scores(run: Run, arm: Arm) -> dict[str, float]:
    tests = [test for fresh in arm.scores if (test := run.ended[fresh].test)]
    return {name: mean(test[name] for test in tests) for name in (tests[0] if tests else ())}
