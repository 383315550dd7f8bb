"""What to train next, and what to make of each result. Every decision reaches the journal first."""

import time
from collections import Counter, deque

import numpy as np

from aro_cluster.run.checkpoints import checkpoint_key
from aro_cluster.run.heartbeat import TrialProgress
from aro_cluster.run.ownership import Ownership
from aro_cluster.run.records import TrialEnded, TrialStarted
from aro_cluster.search.rabbits import Candidate
from aro_datasets.errors import AroError, listed

FIRST_FAILURES = 3
FAILURES_IN_A_ROW = 10
WORKER_DEATHS = 3


def trial_seed(run_seed: int, trial: int) -> int:
    return int(np.random.SeedSequence([run_seed, trial], spawn_key=[1]).generate_state(1)[0])


class Coordinator:
    def __init__(self, ownership: Ownership, per_gpu: int = 1) -> None:
        self._ownership, self._per_gpu = ownership, per_gpu
        self._places: dict[int, int] = {}
        self._waiting_for_room: set[int] = set()
        self.run = run = ownership.run
        self._interrupted = deque(sorted(run.search.running))
        self._first_trials = [*self._interrupted, *range(len(run.started), len(run.started) + FIRST_FAILURES)]
        del self._first_trials[FIRST_FAILURES:]
        # After a stop for failures the user mends the cause, and the defaults deserve another try.
        defaults_waiting = any(each.move == "given" for each in run.search.running.values())
        self._retry_defaults = len(run.ended) >= FIRST_FAILURES and not run.complete and not defaults_waiting
        self._failures: list[TrialEnded] = []
        self._deaths: Counter[int] = Counter()
        self._furthest: Counter[int] = Counter()

    def next_trial(self) -> Candidate | None:
        """An interrupted trial, or else a new one. None means that there is none to start yet."""
        search = self.run.search
        if self._interrupted:
            candidate = search.running[self._interrupted.popleft()]
        elif self._waiting_for_room or self._awaiting_first_success() or not (proposed := search.ask()):
            return None
        else:
            candidate = search.ask_given(0) if self._retry_defaults else proposed
            self._retry_defaults = False
            self.run.record(TrialStarted(candidate, trial_seed(self.run.spec.seed, candidate.trial), time.time()))
        self._ownership.running[candidate.trial] = TrialProgress(candidate.trial)
        self._ownership.publish_soon()
        return candidate

    def places(self, trial: int) -> int:
        """How many of its GPU's places the trial takes."""
        return self._places.get(trial, 1)

    def progressed(self, progress: TrialProgress) -> None:
        self._waiting_for_room.discard(progress.trial)
        self._ownership.running[progress.trial] = progress
        if progress.epochs > self._furthest[progress.trial]:
            self._furthest[progress.trial] = progress.epochs
            del self._deaths[progress.trial]

    def ended(self, trial: TrialEnded) -> None:
        places = self.places(trial.trial)
        if trial.status == "failed" and places < self._per_gpu:
            # Its neighbours may be to blame, so a failure counts only on a GPU of its own.
            self._requeue(trial.trial, 2 * places if trial.out_of_memory else self._per_gpu)
            return
        self._waiting_for_room.discard(trial.trial)
        self.run.record(trial)
        del self._ownership.running[trial.trial]
        self._ownership.publish_soon()
        self.run.store.delete(checkpoint_key(trial.trial))
        self._failures = [] if trial.status == "complete" else [*self._failures, trial]
        if self.run.complete:
            if sum(each.status == "failed" for each in self._failures) >= FAILURES_IN_A_ROW:
                raise self._halt(
                    f"The last {len(self._failures)} trials all failed", self._failures[-FIRST_FAILURES:]
                )
        elif all(number in self.run.ended for number in self._first_trials) or self.run.search.finished:
            raise self._halt("No trial has completed", self._failures[:FIRST_FAILURES])

    def worker_died(self, trial: int, cause: str) -> None:
        """The trial goes on from its checkpoint, unless it keeps dying without getting further."""
        self._deaths[trial] += 1
        if self._deaths[trial] < WORKER_DEATHS:
            last_try = self._deaths[trial] == WORKER_DEATHS - 1
            self._requeue(trial, self._per_gpu if last_try else self.places(trial))
        else:
            cause = f"Its worker died {WORKER_DEATHS} times at the same point. {cause}"
            self.ended(TrialEnded(trial, "failed", [], time.time(), cause=cause))

    def _requeue(self, trial: int, places: int) -> None:
        del self._ownership.running[trial]
        self._interrupted.append(trial)
        self._places[trial] = min(places, self._per_gpu)
        if self._places[trial] > 1:  # New trials would keep taking the places that it needs.
            self._waiting_for_room.add(trial)

    def _awaiting_first_success(self) -> bool:
        """Fast failures must not use up the budget while the slower first trials are still to be judged."""
        all_begun = all(number in self.run.started for number in self._first_trials)
        return all_begun and len(self._failures) >= FAILURES_IN_A_ROW and not self.run.complete

    def _halt(self, reason: str, trials: list[TrialEnded]) -> AroError:
        causes = [f"trial {each.trial} {each.status}: {each.cause}" for each in trials]
        return AroError(
            listed(f"{reason}, so the search has stopped:", causes)
            + "\n`aro status --json` has the tracebacks. Mend the cause and use `aro resume`, or search anew."
        )
