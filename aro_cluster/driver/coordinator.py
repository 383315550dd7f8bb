"""Chooses the trials, and records what becomes of them. Every decision reaches the journal first."""

import math
import time
from collections import Counter, defaultdict, deque
from collections.abc import Container
from contextlib import suppress

import numpy as np
from msgspec.structs import replace

from aro_cluster.driver.assignments import start_record
from aro_cluster.driver.stages import Stages
from aro_cluster.driver.trial import AtStopEpoch, Event, Notice
from aro_cluster.run.checkpoints import DamagedCheckpointError, load_checkpoint
from aro_cluster.run.formatting import duration, scores
from aro_cluster.run.heartbeat import Progress, TrialProgress
from aro_cluster.run.log import Log
from aro_cluster.run.pace import epoch_seconds
from aro_cluster.run.records import Planned, TimeRanOut, TrialEnded, TrialPassed, TrialStatus
from aro_cluster.run.replay import Run
from aro_cluster.search.history import Candidate
from aro_cluster.search.planning import TimeLeft, plan_of
from aro_cluster.search.staged.stages import Finishing
from aro_datasets.errors import AroError, listed
from aro_datasets.redaction import redacted

FIRST_FAILURES = 3
FAILURES_IN_A_ROW = 10
WORKER_DEATHS = 3
HANGS = 2
_GRACE = 0.04
"""The share by which a staged search's final trainings may overrun the time limit."""


class OutOfTimeError(Exception):
    """The run's time limit has passed, with trials still running."""


def trial_seed(run_seed: int, trial: int) -> int:
    return int(np.random.SeedSequence([run_seed, trial], spawn_key=[1]).generate_state(1)[0])


class Coordinator:
    """Makes the driver's decisions: which trial is next, whether it goes on, and when a failure counts.

    It runs nothing. Its caller starts the trials, and passes their events to `receive`.
    """

    def __init__(self, run: Run, log: Log, progress: Progress) -> None:
        self.run, self._log, self._progress = run, log, progress
        self._stages = Stages(run, log, progress) if run.staged else None
        self.per_gpu = 1
        """How many places a GPU has for trials."""
        self._places: dict[int, int] = {}
        self._waiting_for_room: set[int] = set()
        self._interrupted = deque(sorted(run.course.running))
        self._first_trials = [*self._interrupted, *range(len(run.started), len(run.started) + FIRST_FAILURES)]
        del self._first_trials[FIRST_FAILURES:]
        # After a stop for failures the user mends the cause, and the defaults deserve another try.
        defaults_waiting = any(each.move == "given" for each in run.search.running.values())
        all_failed = len(run.ended) >= FIRST_FAILURES and not run.any_sound
        self._retry_defaults = all_failed and not (defaults_waiting or run.staged)
        self._failures: list[TrialEnded] = []
        self._deaths: dict[int, list[str | None]] = defaultdict(list)
        """The nodes on which a trial's workers have died since it last got further."""
        self._hangs: Counter[int] = Counter()
        self._furthest: Counter[int] = Counter()

    def next_trial(self) -> Candidate | None:
        """Starts an interrupted trial again, or else a new one. Returns None if there is none to start yet."""
        search = self.run.search
        if self._interrupted:
            candidate = self.run.course.running[self._interrupted.popleft()]
        elif self._waiting_for_room or self._awaiting_first_success() or not (proposed := self._ask()):
            return None
        else:
            candidate = search.ask_given(0) if self._retry_defaults else proposed
            self._retry_defaults = False
            seed, spare = (
                trial_seed(self.run.spec.seed, candidate.trial),
                self._stages.spare(candidate) if self._stages else None,
            )
            self.run.record(start_record(self.run, candidate, seed, spare))
        self._progress.running[candidate.trial] = TrialProgress(candidate.trial)
        self._progress.changed = True
        return candidate

    def receive(self, event: Event) -> bool:
        """Acts on what a running trial reports. Returns False if the trial is to be stopped."""
        match event:
            case AtStopEpoch():
                return self._goes_on(event.if_stopped)
            case TrialProgress():
                self.progressed(event)
            case TrialEnded():
                self.ended(event)
            case Notice():
                self._log.add(event.text)
        return True

    def check_time(self) -> None:
        """Raises OutOfTimeError, and records it, once the run's time limit has passed."""
        run = self.run
        finishing = run.staged and isinstance(run.staged.stage, Finishing)
        grace = _GRACE * (run.time_limit or 0) if finishing else 0
        if self._seconds_left() + grace <= 0 and not run.course.finished:
            self.run.record(TimeRanOut(time.time()))
            raise OutOfTimeError

    def places(self, trial: int) -> int:
        """How many of its GPU's places the trial takes."""
        return min(self._places.get(trial, 1), self.per_gpu)

    @property
    def demand(self) -> int:
        """The most trials that could run at once from now on."""
        if self._stages:
            return self._stages.demand
        search = self.run.search
        return max(len(search.running) + search.room // search.epochs, search.proof_runs_to_start)

    def progressed(self, progress: TrialProgress) -> None:
        self._waiting_for_room.discard(progress.trial)
        self._progress.running[progress.trial] = progress
        if progress.epochs > self._furthest[progress.trial]:
            self._furthest[progress.trial] = progress.epochs
            self._deaths.pop(progress.trial, None)

    def _goes_on(self, if_stopped: TrialEnded) -> bool:
        """Decides whether a trial stops early. One that has passed this epoch before an interruption goes on."""
        search, trial, epoch = self.run.search, if_stopped.trial, len(if_stopped.curve)
        if not search.awaits(trial, epoch):
            return True
        fitness = if_stopped.curve[-1]["fitness"]
        search.observe(trial, epoch, fitness)
        if search.goes_on(trial, epoch):
            self.run.record(TrialPassed(trial, epoch, fitness, time.time()))
            return True
        self.ended(if_stopped)
        return False

    def ended(self, trial: TrialEnded) -> None:
        """Records a trial's end, or gives it more of its GPU. Raises if too many trials have failed."""
        places = self.places(trial.trial)
        if trial.status == "failed" and places < self.per_gpu:
            # Its neighbours may be to blame, so a failure counts only on a GPU of its own.
            self._requeue(trial.trial, 2 * places if trial.out_of_memory else self.per_gpu)
            return
        self._waiting_for_room.discard(trial.trial)
        self.run.record(replace(trial, time=time.time()))  # The worker's clock may be ahead of ours.
        del self._progress.running[trial.trial]
        self._progress.changed = True
        self._log.add(_ending_line(self.run, trial))
        if self._stages:
            self._stages.settle()
        self._failures = [*self._failures, trial] if trial.broke else []
        if self.run.any_sound:
            if sum(each.status != "diverged" for each in self._failures) >= FAILURES_IN_A_ROW:
                raise self._halt(
                    f"The last {len(self._failures)} trials all failed", self._failures[-FIRST_FAILURES:]
                )
        elif all(number in self.run.ended for number in self._first_trials) or self.run.course.finished:
            raise self._halt("No trial has completed", self._failures[:FIRST_FAILURES])

    def worker_died(
        self, trial: int, cause: str, node: str | None = None, lost: Container[str | None] = ()
    ) -> None:
        """Queues the trial to go on from its checkpoint, or fails it if it keeps dying without getting further.

        A death on a node that is `lost` is not the trial's fault. Ray may learn of the loss only later.
        """
        self._deaths[trial].append(node)
        deaths = sum(each not in lost for each in self._deaths[trial])
        if deaths < WORKER_DEATHS:
            self._log.add(f"Trial {trial} lost its worker, and will go on from its checkpoint.")
            self._requeue(trial, self.per_gpu if deaths == WORKER_DEATHS - 1 else self.places(trial))
        else:
            self._give_up(trial, "failed", f"Its worker died {WORKER_DEATHS} times at the same point. {cause}")

    def hung(self, trial: int, silence: float) -> None:
        """Queues the trial again, since the machine may be to blame. A second hang ends it."""
        self._hangs[trial] += 1
        if self._hangs[trial] < HANGS:
            self._log.add(f"Trial {trial} was silent for {silence:.0f} s, and will go on from its checkpoint.")
            self._requeue(trial, self.per_gpu)
        else:
            cause = f"It hung {HANGS} times, last for {silence:.0f} s after epoch {self._furthest[trial]}."
            self._give_up(trial, "timed_out", cause)

    def hand_back(self, trial: int) -> None:
        """Queues the trial again, for a reason that is not held against it."""
        self._requeue(trial, self.places(trial))

    def _give_up(self, trial: int, status: TrialStatus, cause: str) -> None:
        checkpoint = None
        with suppress(DamagedCheckpointError):
            checkpoint = load_checkpoint(self.run.store, trial)
        curve, hardware = (checkpoint.curve, checkpoint.hardware) if checkpoint else ([], [])
        self.ended(TrialEnded(trial, status, curve, time.time(), hardware, redacted(cause)))

    def _ask(self) -> Candidate | None:
        """Brings the plan up to date, and asks the search. The plan follows the scores, and the pace."""
        if self._stages:
            return self._stages.ask()
        run, search, progress = self.run, self.run.search, self._progress
        on_plateau = 0 < run.spec.plateau * search.epochs <= search.spent - run.spent_at_record
        if run.planned and on_plateau:
            if search.room >= search.epochs:
                self._log.add(f"No new best in {run.spec.plateau} trainings, so the search ends here.")
                run.record(Planned(search.spent, search.next_proof, time.time()))
        elif not (run.planned and search.closed):
            pace = run.time_limit and epoch_seconds(run, progress.running.values())
            slots = max(progress.slots, 1)
            time_left = TimeLeft(slots, max(self._seconds_left(), 0) / pace) if pace else None
            limit, proof = plan_of(search, run.budget, run.spec.proof_epochs, time_left, slots)
            if not run.planned or (limit, proof) != (search.limit, search.next_proof):
                run.record(Planned(limit, proof, time.time()))
        return search.ask()

    def _seconds_left(self) -> float:
        return (self.run.time_limit or math.inf) - self.run.seconds_used(time.time())

    def _requeue(self, trial: int, places: int) -> None:
        del self._progress.running[trial]
        self._interrupted.append(trial)
        self._places[trial] = min(places, self.per_gpu)
        if self._places[trial] > 1:  # New trials would keep taking the places that it needs.
            self._waiting_for_room.add(trial)

    def _awaiting_first_success(self) -> bool:
        """Whether to hold new trials back, so that fast failures do not use up the budget before any result."""
        all_begun = all(number in self.run.started for number in self._first_trials)
        return all_begun and len(self._failures) >= FAILURES_IN_A_ROW and not self.run.any_sound

    def _halt(self, reason: str, trials: list[TrialEnded]) -> AroError:
        causes = [f"trial {each.trial} {each.status}: {each.cause}" for each in trials]
        return AroError(
            listed(f"{reason}, so the search has stopped:", causes)
            + "\n`aro status --json` has the tracebacks. Mend the cause and use `aro resume`, or search anew."
        )


def _ending_line(run: Run, trial: TrialEnded) -> str:
    candidate = run.started[trial.trial].candidate
    fresh = "final" if candidate.parent is None else f"trial {candidate.parent} on a fresh seed"
    origin = {"given": "defaults", "proof": fresh}.get(candidate.move, candidate.move)
    if run.levers and trial.trial not in run.search.history.rows:
        origin += f": {run.levers.described(run.regime(trial.trial))}"
    name = f"Trial {trial.trial} ({origin})"
    if trial.fitness is None:
        return f"{name} {trial.status}: {trial.cause}"
    figures = scores(trial.fitness, trial.final("map50"), trial.final("map50_95"))
    return f"{name}: {figures} in {duration(trial.seconds)}"
