"""Searches from the first trial to the export, with the real journal and a toy trainer."""

import itertools
import json
import re
import time
from statistics import fmean

import pytest
from scipy import stats

from aro_cluster.driver.coordinator import trial_seed
from aro_cluster.results.conclusion import conclusion_of
from aro_cluster.results.export import exported_settings
from aro_cluster.run.replay import Run
from aro_cluster.search.search import STRATEGIES
from aro_datasets.errors import AroError
from support import TWO_AXES, ToyTrainer, invoke, new_run, play, read_table


@pytest.fixture
def start(dataset, tmp_path):
    def start(name="run", **spec):
        return new_run(dataset, tmp_path / name, **{"budget": 20, "epochs": 12, "space": TWO_AXES} | spec)

    return start


@pytest.fixture
def toy(tmp_path):
    return ToyTrainer(tmp_path / "log", noise=0.01)


def rows(run):
    return [row | {"seconds": 0} for row in read_table(run.store.location)]


def said(*command):
    done = invoke(*command)
    return " ".join((done.stdout + done.stderr).split())


def test_the_gain_comes_from_fresh_seeds_at_the_final_length(start, toy):
    run = play(start(budget=40, final_epochs=24), toy)
    trials, conclusion, location = rows(run), conclusion_of(run), run.store.location
    assert 39 * 12 < sum(row["epochs"] for row in trials) == len(toy.trained()) <= 40 * 12
    assert len({row["seed"] for row in trials}) == len(trials)
    stopped = [row for row in trials if row["status"] == "stopped"]
    assert {row["fitness"] for row in stopped} == {None}
    assert {row["epochs"] for row in stopped} <= set(run.search.stop_epochs)
    defaults, winner = (
        [row for row in trials if row["move"] == "proof" and row["parent"] == each]
        for each in (0, conclusion.trial)
    )
    assert [row["epochs"] for row in defaults + winner] == [24] * 4
    fitnesses = ([row["fitness"] for row in runs] for runs in (winner, defaults))
    gain = conclusion.gain
    level = 1 - 0.05 * run.search.proofs[0].round.share
    assert (gain.low, gain.high) == pytest.approx(stats.ttest_ind(*fitnesses).confidence_interval(level))
    assert conclusion.test["winner"]["map50"] == pytest.approx(1 - fmean(row["map50"] for row in winner))
    assert [each.trial for each in run.ended.values() if each.test] == [row["trial"] for row in defaults + winner]

    exported = exported_settings(run)
    assert (exported["epochs"], exported["seed"]) == (24, winner[0]["seed"])
    assert exported["hyperparameters"]["mosaic"] == winner[0]["hp.mosaic"] > 0.95
    for command in ("status", "export"):
        assert f"Trial {conclusion.trial} beats the defaults. Gain {gain.gain:+.4f} (95% interval" in said(
            command, location
        )
        assert "covers seed noise" in said(command, location)
    assert json.loads(invoke("status", location, "--json").stdout)["conclusion"]["gain"]["low"] == gain.low
    assert "Unconfirmed" in said("export", location, "--trial", 0)
    kept = {run.best.trial, conclusion_of(run).fresh_runs[0]}
    assert set(run.store.names("checkpoints")) == {f"{trial:06d}.pt" for trial in kept}


def test_luck_is_called_noise_and_losing_to_the_defaults_exports_them(start, toy):
    toy.slope, outcomes = 0, set()
    for seed in range(6):
        run = play(start(str(seed), seed=seed, budget=8), toy)
        conclusion = conclusion_of(run)
        outcomes.add(conclusion.outcome)
        assert (exported_settings(run)["hyperparameters"] == run.defaults) == (conclusion.gain.gain <= 0)
        assert ("Use the defaults" if conclusion.gain.gain <= 0 else "within the noise") in said(
            "export", run.store.location
        )
    assert outcomes == {"within noise", "defaults"}


def test_a_finalist_that_diverges_on_a_fresh_seed_is_not_exported(start, toy):
    toy.faults = {trial_seed(0, 6): "nan"}
    run = play(start(budget=8, early_stop=False), toy)
    assert exported_settings(run)["hyperparameters"] == run.defaults != run.values(run.best.trial)
    assert "diverged" in said("export", run.store.location)


@pytest.mark.parametrize(("budget", "events", "reason"), [(20, 100, "has not finished"), (7, None, "too small")])
def test_an_export_without_a_proof_says_so(start, toy, budget, events, reason):
    run = play(start(budget=budget), toy, events)
    assert exported_settings(run)["source"]["trial"] == run.best.trial
    assert "Unconfirmed" in (text := said("export", run.store.location))
    assert reason in text


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_search_cut_off_again_and_again_equals_an_uninterrupted_one(start, toy, strategy):
    spec = {"strategy": strategy, "early_stop": True, "budget": 12}
    whole, cut = play(start("whole", **spec), toy), start("cut", **spec)
    for events in itertools.islice(itertools.cycle([3, 4, 5, 7, 8, 20]), 200):
        if not cut.over:
            play(cut, toy, events)
            cut = Run.open(cut.store.location)
    assert rows(cut) == rows(whole)
    assert conclusion_of(cut) == conclusion_of(whole)
    assert "stopped" in {row["status"] for row in rows(cut)}


@pytest.mark.parametrize("spec", [{"early_stop": False}, {"strategy": "random"}, {"strategy": "aro-paper"}])
def test_without_early_stopping_every_trial_is_complete(start, toy, spec):
    assert [row["status"] for row in rows(play(start(**spec), toy))] == ["complete"] * 20


def test_an_extended_run_adds_new_seeds_to_the_earlier_ones(start, toy):
    first = conclusion_of(run := play(start(), toy))
    meanwhile = conclusion_of(run := play(Run.open(run.store.location), toy, 30, budget=40))
    assert (meanwhile.gain, "are unconfirmed" in meanwhile.summary) == (first.gain, True)
    second = conclusion_of(run := play(Run.open(run.store.location), toy))
    fresh = [row for row in rows(run) if row["move"] == "proof"]
    defaults, winner = ([row["fitness"] for row in fresh if row["parent"] == each] for each in (0, second.trial))
    assert (second.outcome, defaults, len(second.fresh_runs)) == ("better", [], len(winner))
    assert second.gain.gain == pytest.approx(fmean(winner) - run.baseline.fitness)
    assert "against the defaults' own trial" in second.summary
    assert "2 proofs count together" in second.summary
    assert "Weights" in said("status", run.store.location)
    assert 39 * 12 < sum(row["epochs"] for row in rows(run)) <= 40 * 12


def test_the_statement_counts_the_runs_that_finished(start, toy):
    toy.faults = {trial_seed(0, 18): "raise"}
    summary = conclusion_of(play(start(budget=30, final_epochs=18, early_stop=False), toy)).summary
    assert "on 3 fresh seeds against 1" in summary
    assert "The defaults failed or diverged on 1 fresh seed." in summary


def test_a_crashing_finalist_is_out_also_for_a_later_search(start, toy):
    toy.faults = {trial_seed(0, trial): "raise" for trial in (4, 6)}
    run = play(start(budget=8, early_stop=False), toy)
    finalist, conclusion = run.started[6].candidate.parent, conclusion_of(run)
    assert conclusion.outcome == "defaults"
    assert f"Trial {finalist} is out: it failed or diverged on 2 fresh seeds." in conclusion.summary
    later = play(start("later", budget=4, **{"from": run.store.location}), toy)
    assert [row["move"] for row in rows(later)] == ["given", "earlier", "earlier", "random"]
    assert run.values(finalist) not in map(later.values, later.started)


@pytest.mark.parametrize(("noise", "said_so"), [(0, "(no interval)"), (1e-6, "(95% interval")])
def test_an_interval_never_has_no_width(start, toy, noise, said_so):
    toy.noise = noise
    summary = conclusion_of(play(start(), toy)).summary
    assert said_so in summary
    assert not re.search(r"interval (\S+) to \1\)", summary)


@pytest.mark.parametrize(
    ("before", "after", "moved"),
    [
        (["low", "high"], {"low": 0.0, "high": 1.0, "default": 0.25}, 0.25),
        ([True, False], {"low": 2, "high": 5, "default": 3}, 3),
        ([8, 9], {"low": 0.0, "high": 1.0}, 1.0),
        ({"low": 5.0, "high": 6.0}, ["a", "b"], "a"),
        ({"low": 5.0, "high": 6.0}, [1, 7, 20], 7),
        ([2.0, 2.25], [1, 2], 2),
    ],
)
def test_earlier_settings_move_into_a_space_of_another_kind(
    start, tmp_path, monkeypatch, toy, before, after, moved
):
    (tmp_path / "moved_space.py").write_text("def train(values, trial): ...")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)

    def search(name, axis, **spec):
        axis = {"choices": axis} if isinstance(axis, list) else axis
        space = {"mosaic": {"low": 0.0, "high": 1.0}, "axis": axis}
        return play(start(name, trainer="moved_space:train", space=space, **spec), toy)

    later = search("later", after, budget=2, **{"from": search("earlier", before, budget=8).store.location})
    assert (later.started[1].candidate.move, repr(later.values(1)["axis"])) == ("earlier", repr(moved))


def test_a_search_starts_from_an_earlier_ones_best_within_its_own_space(start, toy):
    earlier = play(start("earlier"), toy)
    spec = {
        "from": earlier.store.location,
        "budget": 7,
        "space": TWO_AXES | {"mosaic": {"high": 0.9, "default": 0.3}},
    }
    trials = rows(play(start(**spec), toy))
    assert [(row["move"], row["hp.mosaic"]) for row in trials[:2]] == [("given", 0.3), ("earlier", 0.9)]
    assert trials[1]["hp.lr"] == exported_settings(earlier)["hyperparameters"]["lr"]
    assert start(**spec).search.history.origin[1] == 1
    assert start(**spec).over
    with pytest.raises(AroError, match="nothing to start from"):
        start("third", **{"from": start("empty").store.location})


@pytest.fixture
def clock(monkeypatch):
    """Sleeping takes no time but moves the clocks. Returns the seconds that have passed."""
    passed = [0.0]
    monkeypatch.setattr(time, "time", lambda: 1e9 + passed[0])
    monkeypatch.setattr(time, "monotonic", lambda: passed[0])
    monkeypatch.setattr(
        time, "sleep", lambda seconds: passed.__setitem__(0, passed[0] + seconds * (seconds >= 10))
    )
    return lambda: passed[0]


def test_status_says_what_an_interrupted_first_trial_spent(start, toy, clock):
    toy.epoch_seconds = 10
    location = play(start(), toy, 4).store.location
    play(Run.open(location), toy, 1)  # It ends before any further epoch.
    text = said("status", location)
    assert "0 complete, 1 unfinished; 0.2 of 20 trainings spent" in text
    assert "trial 0: epoch 3/12, after 0:00:30" in text
    assert "unfinished.json" not in play(Run.open(location), toy).store.names()


def test_a_timed_search_is_confirmed_in_time_across_an_interruption(start, toy, clock):
    toy.epoch_seconds = 10
    run = play(start(budget=100_000, time="1h"), toy, 100)
    before = clock()
    time.sleep(5000)
    run = play(Run.open(run.store.location), toy)
    assert before > 600
    assert 3420 <= clock() - 5000 <= 3600
    assert (conclusion_of(run).outcome, len(conclusion_of(run).fresh_runs)) == ("better", 3)
    run = play(Run.open(run.store.location), toy, time_limit=7200)
    assert len(run.search.proofs) == 2
    assert 6500 < clock() - 5000 < 7200


def test_the_deadline_cuts_a_trial_that_more_time_resumes(start, toy, clock):
    toy.epoch_seconds = 10
    run = play(start(time="1m"), toy)
    assert (clock(), list(run.search.running)) == (60, [0])
    assert "(out of time)" in said("status", run.store.location)
    assert "already taken" in said("resume", run.store.location, "--time", "30s")
    run = play(Run.open(run.store.location), toy, time_limit=200)
    assert (run.search.finished, list(run.ended)) == (True, [0])
