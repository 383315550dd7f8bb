"""Which settings a run recommends, and how far that is shown."""

from statistics import fmean
from typing import Literal

import msgspec

from aro_cluster.run.state import Run
from aro_cluster.search.proof import CONFIDENCE, Gain, Proof, Verdict

_EARLY_SHARE, _TOLERATED_FALL = 0.7, 0.1
_LUCK = "Each score is one seed's, and the best of many is partly luck."


class Conclusion(msgspec.Struct, frozen=True):
    outcome: Literal["better", "within noise", "defaults", "unconfirmed"]
    trial: int | None
    """The search's trial whose settings are recommended."""
    summary: str
    gain: Gain | None = None
    fresh_runs: list[int] = []
    """The proof's complete trainings of those settings."""
    test: dict[str, dict[str, float]] = {}
    """The fresh runs' mean scores on the test split, for `defaults` and `winner`."""
    warning: str | None = None

    @property
    def exported_trial(self) -> int | None:
        """The training that the export repeats."""
        return (*self.fresh_runs, self.trial)[0]


def conclusion_of(run: Run) -> Conclusion:
    """From the latest proof that reached a verdict, and from no other training."""
    search = run.search
    for proof in reversed(search.proofs):
        if proof.done and (verdict := proof.verdict()):
            summary = _summary(proof, verdict, run.spec.proof_epochs)
            if search.history.candidates[-1].trial > min(proof.scores):
                summary += f" Trials after {max(proof.scores)} are unconfirmed."
            tested = {"defaults": next(iter(proof.arms)), "winner": verdict.winner}
            test = {name: scores for name, trial in tested.items() if (scores := _test_scores(run, proof, trial))}
            fresh = proof.complete_runs(verdict.winner)
            return Conclusion(
                verdict.outcome, verdict.winner, summary, verdict.gain, fresh, test, _early_peak(run, fresh)
            )
    if not search.finished:
        reason = "the search has not finished"
    elif search.proofs:
        reason = "too few of the fresh runs completed"
    elif search.next_proof:
        reason = "no trial but the defaults completed"
    else:
        reason = "the budget or the time was too small for fresh runs"
    best = run.best
    trial, warning = (best.trial, _early_peak(run, [best.trial])) if best else (None, None)
    return Conclusion("unconfirmed", trial, f"Unconfirmed: {reason}. {_LUCK}", warning=warning)


def weights_to_keep(run: Run) -> set[int]:
    """The best trial's, the export's, and those that an unfinished proof may yet make the export's."""
    undecided = [trial for proof in run.search.proofs if not proof.done for trial in proof.scores]
    chosen = (best.trial if (best := run.best) else None, conclusion_of(run).exported_trial)
    return {*undecided, *(trial for trial in chosen if trial is not None)}


def _early_peak(run: Run, trials: list[int]) -> str | None:
    curves = [[point["fitness"] for point in run.ended[trial].curve] for trial in trials]
    mean = list(map(fmean, zip(*curves, strict=False)))
    peak = mean.index(max(mean)) + 1
    if peak > _EARLY_SHARE * len(mean) or mean[-1] >= max(mean) - _TOLERATED_FALL * abs(max(mean)):
        return None
    return (
        f"These settings peak early: fitness {max(mean):.4f} at epoch {peak}, and {mean[-1]:.4f} at {len(mean)}. "
        "A longer training may do worse."
    )


def _summary(proof: Proof, verdict: Verdict, epochs: int) -> str:
    gain, size = verdict.gain, proof.size
    if gain is None:
        return "Use the defaults: every finalist diverged on a fresh seed."
    finding = {
        "better": f"Trial {gain.finalist} beats the defaults",
        "within noise": f"The gain of trial {gain.finalist} is within the noise",
        "defaults": f"Use the defaults: trial {gain.finalist}, the best finalist, did no better",
    }[verdict.outcome]
    picking = f", and allows for picking among {size.finalists} finalists" if size.finalists > 1 else ""
    return (
        f"{finding}. Gain {gain.gain:+.4f} ({CONFIDENCE:.0%} interval {gain.low:+.4f} to {gain.high:+.4f}): "
        f"fitness {gain.fitness:.4f} against {gain.defaults_fitness:.4f}, on {size.seeds} fresh seeds each at "
        f"{epochs} epochs. The interval covers seed noise on this validation split only{picking}."
    )


def _test_scores(run: Run, proof: Proof, trial: int) -> dict[str, float]:
    tests = [test for fresh in proof.complete_runs(trial) if (test := run.ended[fresh].test)]
    return {name: fmean(test[name] for test in tests) for name in (tests[0] if tests else ())}
