import dataclasses
import itertools
import math
import sys

import numpy as np
import pytest
from scipy import stats

from aro_cluster.search.gain import gain_over
from aro_cluster.search.planning import TimeLeft, plan_of
from aro_cluster.search.proof import Proof, error_rate
from aro_cluster.search.proof_size import ProofSize, sizes_for
from aro_cluster.search.search import Search
from aro_cluster.search.space import Parameter, Space
from aro_cluster.search.strategy import random_search

SPACE = Space([Parameter("x"), Parameter("y")])


def new(budget, **options):
    return Search(SPACE, budget=budget, given=[{"x": 0.5, "y": 0.5}], **{"seed": 0} | options)


def verdict_of(*proofs):
    """Each proof is the fresh scores of its trials, with the defaults' first."""
    done, numbers = [], itertools.count(100)
    for scores in proofs:
        done.append(Proof(ProofSize(len(scores) - 1, len(scores[0])), tuple(done)))
        carry_out(done[-1], scores, numbers)
    return done[-1].verdict()


def carry_out(proof, scores, numbers=None):
    """Gives each trial as many of its scores as the proof wants."""
    numbers = numbers or itertools.count(100)
    for trial in scores:
        proof.enter(trial, str(trial))
    while (trial := proof.short_arm) is not None:
        proof.add_run(trial, run := next(numbers))
        proof.tell(run, scores[trial][len(proof.arms[trial]) - 1])
    assert proof.done
    return proof


def extend(search, budget, score):
    """Returns the trials that it started."""
    search.plan(*plan_of(search, budget, 1))
    started = []
    while candidate := search.ask():
        search.start(candidate)
        search.tell(candidate.trial, score(candidate))
        started.append(candidate)
        if not search.closed:
            search.plan(*plan_of(search, budget, 1))
    assert search.finished
    return started


def test_one_finalist_has_students_interval():
    defaults, finalist = [0.30, 0.33, 0.29, 0.31], [0.36, 0.34, 0.39, 0.33]
    gain = verdict_of({0: defaults, 7: finalist}).gain
    assert (gain.low, gain.high) == pytest.approx(stats.ttest_ind(finalist, defaults).confidence_interval())


def test_several_finalists_have_an_interval_a_little_wider_than_dunnetts():
    defaults, *finalists = np.random.default_rng(0).normal([[0], [1], [3], [2]], 1, (4, 4))
    gain = verdict_of(dict(enumerate([defaults, *finalists]))).gain
    exact = stats.dunnett(*finalists, control=defaults, rng=0).confidence_interval()
    assert gain.finalist == 2
    assert 1 < (gain.high - gain.low) / (exact.high[1] - exact.low[1]) < 1.05


@pytest.mark.parametrize(("budget", "known"), [(8, 1), (15, 1), (20, 0), (20, 1), (60, 1), (100, 0), (240, 1)])
def test_luck_is_seldom_claimed_and_a_real_gain_mostly_is(budget, known):
    size, rng = sizes_for(budget, known=known)[-1], np.random.default_rng(budget)

    def claimed(gain):
        draws = rng.normal(0, 1, (400, size.finalists + 1, size.seeds + 1))
        draws[:, 1] += gain
        proofs = (
            carry_out(Proof(size, known={0: each[0][-1]} if known else {}), dict(enumerate(each)))
            for each in draws.tolist()
        )
        return np.mean([proof.verdict().outcome == "better" for proof in proofs])

    assert claimed(0) < 0.045
    assert claimed(3) > (0.84 if budget >= 20 else 0.45)


@pytest.mark.parametrize("known", [0, 1])
@pytest.mark.parametrize("slots", [1, 2, 3, 4, 7, 50])
def test_rounds_share_the_error_rate_and_take_no_longer_than_allowed(slots, known):
    for patience in (0, 1):
        for size in sizes_for(240, known=known, slots=slots, patience=patience):
            steps = np.diff([0, *(each.runs(size.finalists) for each in size.rounds)])
            assert sum(each.share for each in size.rounds) == pytest.approx(1)
            assert steps.min() > 0
            assert np.ceil(steps / slots).sum() <= math.ceil(size.runs / slots) + patience


def test_an_early_interval_is_students_at_the_share_of_its_round():
    size = ProofSize.sequential(1, 5, 3, known=1)
    gain = carry_out(Proof(size, known={0: 0}), {0: [], 7: [20, 21, 23]}).verdict().gain
    exact = stats.ttest_ind([20, 21, 23], [0]).confidence_interval(1 - 0.05 * size.rounds[0].share)
    assert (gain.low, gain.high) == pytest.approx(exact)


@pytest.mark.parametrize(("gain", "proof"), [(100, [27, 28, 29]), (0, [22, 23, 24, 25])])
def test_a_wide_gap_leaves_the_search_more_of_the_budget(gain, proof):
    search, rng = new(30, strategy=random_search), np.random.default_rng(0)
    order = extend(search, 30, lambda each: rng.normal(gain * (each.values["x"] != 0.5)))
    assert [each.trial for each in order if each.move == "proof"][:4] == proof
    assert len(order) == 30


def test_a_proof_that_ends_early_gives_the_rest_to_the_search_and_an_extension_searches_first():
    search = new(30, strategy=random_search)
    for budget, proof in ((30, [22, 23, 24]), (38, []), (58, [50, 51, 52])):
        order = extend(search, budget, lambda each: each.values["x"] + each.trial * 1e-6)
        assert ([each.trial for each in order if each.move == "proof"], search.started) == (proof, budget)
        assert search.verdict().outcome == "better"


@pytest.mark.parametrize(
    ("defaults", "finalist", "outcome", "runs"),
    [
        ([], [20, 21, 22], "better", (0, 3)),
        ([0], [1, 1, 1], "better", (1, 3)),
        ([0.5], [6, 7, 8], "better", (1, 3)),
        ([1, -1, 0], [1, 2, 0, 1, 1], "within noise", (3, 5)),
        ([1], [-1, 0, -2], "defaults", (1, 3)),
        ([1], [20, None, 22], "defaults", (1, 3)),
    ],
)
def test_a_proof_stops_when_it_knows(defaults, finalist, outcome, runs):
    proof = carry_out(Proof(ProofSize.sequential(1, 5, 3, known=1), known={0: 0}), {0: defaults, 7: finalist})
    assert (proof.verdict().outcome, tuple(map(len, proof.arms.values())), proof.runs) == (
        outcome,
        runs,
        sum(runs),
    )


def test_one_run_of_a_finalist_is_judged_by_the_noise_of_the_defaults():
    gain = (
        carry_out(Proof(ProofSize.sequential(1, 1, 2, known=1), known={0: 1}), {0: [2, 4], 7: [9]}).verdict().gain
    )
    assert (gain.low, gain.high) == pytest.approx(stats.ttest_ind([9], [1, 2, 4]).confidence_interval())


@pytest.mark.parametrize("workers", [1, 4, 40])
@pytest.mark.parametrize(("budget", "runs"), [(7, 0), (8, 4), (20, 8), (60, 12)])
def test_the_proof_follows_the_search_within_the_budget(budget, runs, workers):
    search, rng, order = new(budget), np.random.default_rng(0), []
    search.plan(*plan_of(search, budget, 1))
    while not search.finished:
        while len(search.running) < workers and (candidate := search.ask()):
            if candidate.move == "proof" and candidate.parent:
                assert not search.history.running
            search.start(candidate)
            order.append(candidate)
        ending = search.running[rng.choice(list(search.running))]
        search.tell(ending.trial, ending.values["x"])
    fresh = [each for each in order if each.move == "proof"]
    assert (len(order), fresh) == (budget, order[budget - runs :][: search.proof_runs])
    assert all(each.values == order[each.parent].values for each in fresh)
    if runs:
        winner = order[search.proofs[0].verdict().winner]
        assert winner.values["x"] == pytest.approx(max(each.values["x"] for each in order[:-runs]), abs=0.02)


@pytest.mark.parametrize(
    ("scores", "verdict"),
    [
        ([1, 1.1, 5, 5.1, 2, 2.1], ("better", 3)),
        ([1, 3, 2, 3, 0, 1], ("within noise", 3)),
        ([5, 6, 1, 2, 2, 3], ("defaults", 0)),
        ([1, 1, 1, 1, 1, 1], ("defaults", 0)),
        ([1, 1.1, 9, None, 5, 5.1], ("better", 4)),
        ([1, 1.1, 9, None, None, 9], ("defaults", 0)),
        ([1, 1.1, 5, 5.1, 9, -1e30], ("better", 3)),
        ([1, 1.1, 5, 5.1, -1e308, -1.7e308], ("better", 3)),
        ([None, None, 1, 2, 3, 4], ("unconfirmed", 4)),
        ([None, None, 2, None, None, None], None),
    ],
)
def test_verdicts(scores, verdict):
    found = verdict_of({0: scores[:2], 3: scores[2:4], 4: scores[4:]})
    assert (found and (found.outcome, found.winner)) == verdict


def test_the_runs_of_all_proofs_count_together():
    gain = verdict_of({0: [0, 1, 2], 5: [1, 2, 4]}, {0: [1, 0], 5: [2, 3]}).gain
    exact = stats.ttest_ind([1, 2, 4, 2, 3], [0, 1, 2, 1, 0]).confidence_interval(1 - 2 * error_rate(2))
    assert (gain.low, gain.high) == pytest.approx(exact)
    assert 0.049 < sum(map(error_rate, range(1, 1000))) < 0.05


@pytest.mark.parametrize(
    ("later", "verdict"),
    [
        ({5: [2, 4]}, ("better", 5)),
        ({6: [-20, 40]}, ("better", 5)),
        ({6: [None, 9]}, ("better", 5)),
        ({6: [9, 10]}, ("better", 6)),
        ({5: [-3, -2]}, ("within noise", 5)),
        ({5: [3, None]}, ("defaults", 0)),
    ],
)
def test_only_contrary_runs_undo_a_claim(later, verdict):
    found = verdict_of({0: [0, 1, -1, 0], 5: [3, 2, 4, 3]}, {0: [1, -1]} | later)
    assert (found.outcome, found.winner) == verdict


def test_a_refuted_finalist_does_not_return_when_the_defaults_fall():
    assert verdict_of({0: [1, 2], 5: [1, 1.5]}, {0: [0, 0.1], 6: [-1, -2]}).winner == 0


@pytest.mark.parametrize("scale", [1e-300, 1e30, 1e307])
def test_the_interval_holds_at_any_scale(scale):
    defaults, finalist = np.array([1, 1.5, 2]), np.array([7, 8, 8.5])
    gain = gain_over((scale * defaults).tolist(), 1, (scale * finalist).tolist(), 0.025)
    exact = stats.ttest_ind(finalist, defaults).confidence_interval()
    assert (gain.low / scale, gain.high / scale) == pytest.approx(exact)


def test_a_gain_beyond_the_largest_float_stays_a_number():
    most = sys.float_info.max
    assert all(map(math.isfinite, dataclasses.astuple(gain_over([-most] * 3, 1, [most, most, -most], 0.025))))


def test_scores_that_ignore_the_seed_have_no_interval():
    found = verdict_of({0: [0.1, 0.1, 0.1], 1: [0.3, 0.1 + 0.2, 0.3]})
    assert (found.outcome, found.gain.low, found.gain.high) == ("better", None, None)


def test_extensions_add_few_false_claims_and_keep_true_ones():
    def claims(gain, budgets, seed):
        search, rng, found = new(30, seed=seed, strategy=random_search), np.random.default_rng([1, seed]), []
        search.ranked = list  # Any finalist will do, and the model takes most of the time.
        for budget in budgets:
            extend(search, budget, lambda each: rng.normal(gain * (each.values["x"] != 0.5)))
            found.append(search.verdict().outcome == "better")
        return found

    assert np.mean([any(claims(0, range(30, 70, 10), seed)) for seed in range(300)]) <= 0.05
    assert np.mean([claims(3, [30, 40], seed)[-1] for seed in range(200)]) >= 0.9


@pytest.mark.parametrize("fresh_score", [None, -1.0])
def test_a_finalist_that_is_out_is_not_tested_again(fresh_score):
    def score(each):
        return fresh_score if each.move == "proof" and each.parent else each.values["x"]

    search = new(20)
    for budget in (20, 30, 40, 50):
        extend(search, budget, score)
    assert len({setting for proof in search.proofs for setting in proof.settings.values()}) == 5
    assert search.verdict().outcome == "defaults"


@pytest.mark.parametrize(("choices", "sizes"), [((1, 2), [1]), ((1, 2, 3, 4, 5), [3, 1])])
def test_in_a_small_space_each_other_setting_is_a_finalist_once_and_a_replay_agrees(choices, sizes):
    def small():
        return Search(
            Space([Parameter("n", choices=choices)]), budget=1, seed=0, given=[{"n": 1}], strategy=random_search
        )

    search, replayed = small(), small()
    for budget in (100, 140):
        for each in extend(search, budget, lambda each: -each.values["n"]):
            if not replayed.closed or each.move != "proof":
                replayed.plan(*plan_of(replayed, budget, 1))
            replayed.start(each)
            replayed.tell(each.trial, -each.values["n"])
    assert [proof.size.finalists for proof in search.proofs] == sizes
    finalists = [search.history.candidates[search.history.rows[trial]] for trial in search.verdict().arms][1:]
    assert sorted(each.values["n"] for each in finalists) == list(choices[1:])
    assert replayed.proofs == search.proofs


def test_an_older_journal_whose_finalist_was_the_defaults_replays():
    search = Search(Space([Parameter("n", choices=(1,))]), budget=8, seed=0, given=[{"n": 1}])
    first, *_ = extend(search, 8, lambda each: 0.0)
    search.plan(4, ProofSize(1, 2))
    for trial, parent in enumerate([0, 0, 2, 2], 4):
        search.start(dataclasses.replace(first, trial=trial, move="proof", parent=parent))
        search.tell(trial, parent + trial / 100)
    verdict = search.verdict()
    assert (search.finished, verdict.outcome, len(verdict.arms[0].scores)) == (True, "defaults", 4)


@pytest.mark.parametrize(
    ("budget", "final", "time", "limit", "runs"),
    [
        (30, 10, None, 220, 8),
        (30, 30, None, 180, 4),
        (30, 40, None, 300, 0),
        (30, 10, TimeLeft(2, 1000), 220, 8),
        (1000, 10, TimeLeft(2, 111), 121, 8),
        (1000, 10, TimeLeft(1, 12), 10, 0),
        (1000, 10, TimeLeft(50, 9), 0, 0),
    ],
)
def test_plans_keep_room_for_the_proof(budget, final, time, limit, runs):
    planned, proof = plan_of(new(budget, epochs=10), budget, final, time)
    assert (planned, proof.runs if proof else 0) == (limit, runs)
