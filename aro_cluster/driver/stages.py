"""Takes a staged search from stage to stage, and chooses each of its trials."""

import math
import time

from aro_cluster.driver.observations import is_climbing, seen_in, spare_seconds
from aro_cluster.run.heartbeat import Progress
from aro_cluster.run.log import Log
from aro_cluster.run.records import Planned, StageBegan
from aro_cluster.run.replay import Run
from aro_cluster.search.history import Candidate, Move
from aro_cluster.search.proof_size import ProofSize, Round
from aro_cluster.search.staged.beliefs import FLOOR
from aro_cluster.search.staged.choices import RACE_SHARE, TUNING_GAIN, Final, Outlook
from aro_cluster.search.staged.levers import Regime
from aro_cluster.search.staged.outlook import Left, outlook_of, probe
from aro_cluster.search.staged.stages import Finishing, Over, Racing, Stage, Tuning, Values
from aro_cluster.trainers.staged.values import StagedValues
from aro_datasets.errors import AroError

_MOST_RACING_TRIALS = 40
_WORTH_A_NEW_SETUP = 0.1
"""How much better a tuning regime must be forecast to score, for the trials so far to be left behind."""
_LEAST_OF_THE_RESULT = 0.5
"""Another round needs this share of what the present result took to train."""
_GROWTH_OF_DEFAULTS, _MOST_LOST_ROUNDS, _TIME_TO_ASK = 4, 2, 1.5
_RIGID_SHARE = 0.9
"""The share of the time that is planned, where the length is fixed."""
_RIGID_OVERRUN = 0.03
_MOST_PLANNED = 10_000


class Stages:
    """Decides from the journal and the clock alone, so that a resumed search goes on as it would have."""

    def __init__(self, run: Run, log: Log, progress: Progress) -> None:
        assert run.staged and run.levers
        self._run, self._log, self._progress = run, log, progress
        self._staged, self._levers = run.staged, run.levers
        self._values = StagedValues(run.spec, run.levers, run.shards.manifest.summary)
        self._asked_in_vain: tuple[int, ...] | None = None

    def ask(self) -> Candidate | None:
        """The next trial, or None while there is none to start. It records any change of stage first."""
        state = len(self._run.started), len(self._run.ended), self._progress.slots
        if state == self._asked_in_vain:  # It is asked several times a second, and an outlook takes a while.
            return None
        while True:
            stage = self._staged.stage
            candidate = self._ask_stage()
            if candidate or self._staged.stage is stage:
                self._asked_in_vain = None if candidate else state
                return candidate

    def settle(self) -> None:
        """Ends the search, or begins another round, once the final trainings are done."""
        staged = self._staged
        if isinstance(staged.stage, Finishing) and staged.proofs[-1].done:
            self._after_the_round()

    def spare(self, candidate: Candidate) -> float | None:
        """For a trial that fits its length to the time, the seconds that it must leave."""
        run, (least, most) = self._run, self._levers.epochs
        if not run.time_limit or not self._is_finalist(candidate):
            return None
        proof, left = self._staged.proofs[-1], self._left()
        begun = sum(map(len, list(proof.arms.values())[1:]))
        if least == most:  # A fixed length gives way only where no final training would end otherwise.
            return spare_seconds(run) - _RIGID_OVERRUN * run.time_limit if begun < left.slots else None
        # The waves still to come get as much time as this one.
        waves = math.ceil(proof.size.seeds / left.slots) - begun // left.slots
        return spare_seconds(run) + left.seconds * (1 - 1 / waves)

    @property
    def demand(self) -> int:
        """The most trials that could run at once from now on."""
        staged, tuning = self._staged, self._staged.tuning
        match staged.stage:
            case Finishing():
                return len(staged.running) + staged.proofs[-1].most_to_start
            case Tuning():
                return len(staged.running) + tuning.room // tuning.epochs + staged.stage.final.seeds
        return 0 if staged.finished else self._run.likely_trainings

    def _ask_stage(self) -> Candidate | None:
        match stage := self._staged.stage:
            case Racing():
                return self._race()
            case Tuning():
                return self._tune(stage.final)
            case Finishing() if not self._staged.proofs[-1].done:
                return self._ask_final()
        if not self._staged.finished:
            self._after_the_round()
        return None

    def _ask_final(self) -> Candidate | None:
        """The proof's next run. A finalist waits for the defaults' slots, so that its seeds get equal time."""
        staged, candidate = self._staged, self._staged.ask_final()
        crowded = self._run.time_limit and staged.proofs[-1].size.runs > self._progress.slots
        waits = crowded and not all(map(self._is_finalist, staged.running.values()))
        return None if candidate and waits and self._is_finalist(candidate) else candidate

    def _is_finalist(self, candidate: Candidate) -> bool:
        defaults = self._staged.defaults
        return candidate.move == "proof" and bool(defaults and candidate.parent != defaults.trial)

    def _race(self) -> Candidate | None:
        run, staged, levers = self._run, self._staged, self._levers
        if not run.any_sound:
            # Each slot may time a network of its own. After failures, they are tried again.
            busy = {levers.regime_of(each.values).network for each in staged.running.values()}
            idle = [each for each in (levers.defaults.network, *range(len(levers.networks))) if each not in busy]
            move: Move = "given" if idle[:1] == [levers.defaults.network] else "race"
            return self._untuned(move, probe(levers, idle[0])) if idle else None
        outlook = self._outlook()
        if not staged.looks and outlook.least_needed > 1:
            needed = run.seconds_used(time.time()) + _TIME_TO_ASK * outlook.least_needed * self._left().seconds
            raise AroError(
                "The quickest training of the size and length that you gave does not fit in the time. Search anew "
                f"without them, or go on with: {run.resume_command()} --time {math.ceil(needed / 60)}m"
            )
        if self._needs_defaults(outlook):
            return self._untuned("given", outlook.defaults())
        raced = [run.regime(trial) for trial in range(staged.round_began, staged.started)]
        spent = sum(outlook.load[outlook.at(each)] for each in raced)
        most = RACE_SHARE * (1 + spent) - spent
        if len(raced) < _MOST_RACING_TRIALS and (regime := outlook.race(most)):
            return self._untuned("race", regime)
        if staged.running:
            return None
        if regime := outlook.timing([run.regime(trial) for trial in run.started]):
            return self._untuned("race", regime)
        if small := outlook.tuning():
            self._begin_tuning(outlook, *small)
        else:
            final, setup = outlook.final(), staged.setup
            is_tuned = setup and levers.regime_of(setup.defaults).network == final.regime.network
            if run.earlier and not is_tuned:
                self._log.add("There is no room for tuning, so the settings from --from are not tried.")
            self._finish(outlook, final, staged.tuned()[:2] if is_tuned else [])
        return None

    def _needs_defaults(self, outlook: Outlook) -> bool:
        """Whether they have so far been cut far more than they need be, as in the first trial."""
        assert outlook.compared and self._staged.defaults
        if self._staged.defaults.trial in self._staged.running:
            return False
        before, now = outlook.compared, outlook.defaults()
        has_grown = outlook.load[outlook.at(now)] >= _GROWTH_OF_DEFAULTS * outlook.load[outlook.at(before)]
        return now != before and (now == self._levers.defaults or bool(has_grown))

    def _begin_tuning(self, outlook: Outlook, regime: Regime, final: Final) -> None:
        setup, levers, carried = self._staged.setup, self._levers, []
        if setup and (before := levers.regime_of(setup.defaults)).network == regime.network:
            if outlook.score(regime) - outlook.score(before) < _WORTH_A_NEW_SETUP:
                self._begin(Tuning(final, None), f"Tuning goes on: {levers.described(before)}.")
                return
            carried = self._promoted(self._staged.tuned()[:1], regime)
        trials = outlook.trials_before(final, regime)
        setup = self._values.setup(regime, trials, final.regime.epochs, [*carried, *self._run.earlier])
        names = ", ".join(each.name for each in setup.parameters)
        self._begin(Tuning(final, setup), f"Tuning {names} in about {trials} trials: {levers.described(regime)}.")

    def _promoted(self, tuned: list[int], regime: Regime) -> list[Values]:
        setup = self._staged.setup
        return [self._values.promoted(self._run.values(each), setup, regime) for each in tuned if setup]

    def _tune(self, final: Final) -> Candidate | None:
        run, staged, outlook = self._run, self._staged, self._outlook()
        assert staged.setup
        tuning, regime = staged.tuning, self._levers.regime_of(staged.setup.defaults)
        if not self._on_plateau() and (trials := outlook.trials_before(outlook.trimmed(final), regime)):
            limit = tuning.committed + min(trials, _MOST_PLANNED) * tuning.epochs
            if limit != tuning.limit:
                run.record(Planned(limit, None, time.time()))
            return staged.ask_tuning()
        if not staged.running:
            if self._on_plateau():
                self._log.add(f"No new best in {run.spec.plateau} trials, so the tuning ends here.")
            self._finish(outlook, outlook.final(network=regime.network), staged.tuned()[:2])
        return None

    def _finish(self, outlook: Outlook, final: Final, tuned: list[int]) -> None:
        run, staged, levers = self._run, self._staged, self._levers
        assert staged.defaults
        regime = self._filling(outlook, final)
        if not outlook.may_train(regime):
            return self._begin(Over(), "Every network has failed at the sizes that the result may have.")
        settings = self._promoted(tuned, regime)
        diverged = [run.values(each.trial) for each in run.ended.values() if each.status == "diverged"]
        barred = [staged.defaults.values, *diverged]
        finalist = next((each for each in (*settings, self._values.untuned(regime)) if each not in barred), None)
        if not finalist:
            return self._begin(Over(), "Nothing but the defaults is left to train.")
        known = int(run.ended[staged.defaults.trial].status == "complete")
        # Under a time limit they are the last trainings, so nothing could use what an early end saved.
        if final.seeds > 1 and final.defaults_seeds and not run.time_limit:
            size = ProofSize.sequential(1, final.seeds, final.defaults_seeds, known=known, slots=outlook.slots)
        else:
            size = ProofSize(1, final.seeds, (Round(final.seeds, final.defaults_seeds),), known)
        seeds = f"{'up to ' * bool(size.rounds[1:])}{final.seeds} fresh seed{'s' * (final.seeds > 1)}"
        text = f"Final training, on {seeds}: {levers.described(regime)}."
        if settings and finalist in settings:
            text += f" It has the settings of trial {tuned[settings.index(finalist)]}."
        defaults = run.ended[staged.defaults.trial]
        if regime.epochs > len(defaults.curve) and is_climbing(defaults):
            text += (
                f" It is longer than the defaults, whose curve was still climbing at epoch {len(defaults.curve)}."
            )
        return self._begin(Finishing([finalist], size), text)

    def _filling(self, outlook: Outlook, final: Final) -> Regime:
        """The final regime, with the length between two of the outlook's that uses what is left."""
        regime, longest = final.regime, int(outlook.regimes[:, 2].max())
        if outlook.score(regime._replace(epochs=longest)) <= outlook.score(regime):
            return regime
        return regime._replace(
            epochs=max(min(int(regime.epochs / outlook.share_of(final)), longest), regime.epochs)
        )

    def _after_the_round(self) -> None:
        """Begins another round if what is left could pay for a result about as good as the present one."""
        run, staged = self._run, self._staged
        verdict = staged.verdict()
        winner = verdict and verdict.arms[verdict.winner]
        best = winner.fitness if winner else max((each.fitness or 0 for each in run.complete), default=0)
        outlook = self._outlook()
        final = outlook.final()
        fits = outlook.share_of(final) <= 1 and outlook.may_train(final.regime)
        if winner:  # The forecast is not to be trusted for a far smaller training.
            present = outlook.at(run.regime(winner.trial))
            fits = fits and outlook.share()[present] * _LEAST_OF_THE_RESULT <= 1
        promising = outlook.score(final.regime) + TUNING_GAIN >= math.log(max(best, 0) + FLOOR)
        lost = [proof for proof in staged.proofs if None in proof.scores.values()]
        goes_on = staged.extended or not (self._on_plateau() or len(lost) >= _MOST_LOST_ROUNDS)
        if fits and promising and goes_on:
            self._begin(Racing(), "What is left pays for another round.")
        else:
            too_small = "The extension could not pay for a better model than the one that the run has."
            self._begin(Over(), too_small if staged.extended else None)

    def _on_plateau(self) -> bool:
        return 0 < self._run.spec.plateau <= self._staged.trials_since_best()

    def _untuned(self, move: Move, regime: Regime) -> Candidate:
        return self._staged.candidate(move, self._values.untuned(regime))

    def _begin(self, stage: Stage, text: str | None) -> None:
        self._run.record(StageBegan(stage, time.time()))
        if text:
            self._log.add(text)

    def _outlook(self) -> Outlook:
        return outlook_of(self._levers, seen_in(self._run, self._values), self._left())

    def _left(self) -> Left:
        run = self._run
        spent = run.spent + sum(run.cost_of_epochs(trial, run.length(trial)) for trial in self._staged.running)
        epochs = run.budget * run.spec.epochs - spent if run.has_budget else math.inf
        seconds = (run.time_limit or math.inf) - run.seconds_used(time.time()) - spare_seconds(run)
        if len(set(self._levers.epochs)) == 1:
            seconds *= _RIGID_SHARE
        return Left(epochs, seconds, max(self._progress.slots, 1))
