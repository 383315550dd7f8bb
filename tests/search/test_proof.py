import numpy as np
import pytest
from scipy import stats

from aro_cluster.search.planning import TimeLeft, plan_of
from aro_cluster.search.proof import Proof, ProofSize, gain_over, proof_size
from aro_cluster.search.search import Search
from aro_cluster.search.space import Parameter, Space

SPACE = Space([Parameter("x"), Parameter("y")])


def new(budget, **options):
    return Search(SPACE, budget=budget, given=[{"x": 0.5, "y": 0.5}], **{"seed": 0} | options)


def test_one_finalist_has_students_interval():
    defaults, finalist = [0.30, 0.33, 0.29, 0.31], [0.36, 0.34, 0.39]
    gain = gain_over(defaults, {7: finalist})
    assert (gain.low, gain.high) == pytest.approx(stats.ttest_ind(finalist, defaults).confidence_interval())


def test_several_finalists_have_an_interval_a_little_wider_than_dunnetts():
    defaults, *finalists = np.random.default_rng(0).normal([[0], [1], [3], [2]], 1, (4, 4))
    gain = gain_over(defaults.tolist(), dict(enumerate(finalists)))
    exact = stats.dunnett(*finalists, control=defaults, rng=0).confidence_interval()
    assert gain.finalist == 1
    assert 1 < (gain.high - gain.low) / (exact.high[1] - exact.low[1]) < 1.05


@pytest.mark.parametrize("budget", [8, 15, 20, 60, 100, 240])
def test_luck_is_seldom_claimed_and_a_real_gain_mostly_is(budget):
    size, rng = proof_size(budget, budget), np.random.default_rng(budget)

    def claimed(gain):
        draws = rng.normal(0, 1, (1500, size.finalists + 1, size.seeds))
        draws[:, 1] += gain
        return np.mean([gain_over(defaults, dict(enumerate(rest))).low > 0 for defaults, *rest in draws.tolist()])

    assert claimed(0) < 0.04
    assert claimed(3) > (0.85 if budget >= 20 else 0.35)


@pytest.mark.parametrize("workers", [1, 4, 40])
@pytest.mark.parametrize(("budget", "runs"), [(7, 0), (8, 4), (20, 8), (60, 12)])
def test_the_proof_comes_last_and_within_the_budget(budget, runs, workers):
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
    assert [each.move == "proof" for each in order] == [False] * (budget - runs) + [True] * runs
    assert all(each.values == order[each.parent].values for each in order[budget - runs :])
    if runs:
        winner = order[search.proofs[0].verdict().winner]
        assert winner.values["x"] == pytest.approx(max(each.values["x"] for each in order), abs=0.02)


@pytest.mark.parametrize(
    ("scores", "diverged", "verdict"),
    [
        ([1, 1.1, 5, 5.1, 2, 2.1], (), ("better", 3)),
        ([1, 3, 2, 3, 0, 1], (), ("within noise", 3)),
        ([5, 6, 1, 2, 2, 3], (), ("defaults", 0)),
        ([1, 1, 1, 1, 1, 1], (), ("defaults", 0)),
        ([1, 1.1, 9, None, 5, 5.1], (13,), ("better", 4)),
        ([1, 1.1, 9, None, 5, 5.1], (), ("better", 3)),
        ([1, 1.1, 9, None, None, 9], (13, 14), ("defaults", 0)),
        ([None, None, 1, 2, 3, 4], (), None),
        ([1, None, 2, None, None, None], (), None),
    ],
)
def test_verdicts(scores, diverged, verdict):
    proof = Proof(
        ProofSize(2, 2), {0: [10, 11], 3: [12, 13], 4: [14, 15]}, dict(enumerate(scores, 10)), set(diverged)
    )
    found = proof.verdict()
    assert (found and (found.outcome, found.winner)) == verdict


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
