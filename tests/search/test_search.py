import pickle
from pathlib import Path

import numpy as np
import pytest

from aro_cluster.search.search import STRATEGIES, Search
from aro_cluster.search.space import Parameter, Space

SPACE = Space(
    [
        Parameter("rate", 1e-5, 1, log=True),
        Parameter("share", 0, 1),
        Parameter("depth", 1, 20, integer=True),
        Parameter("kind", choices=("a", "b", "c")),
    ]
)
DEFAULTS = {"rate": 0.003, "share": 0.0, "depth": 2, "kind": "a"}
STOPPING = {"epochs": 20, "stop_epochs": (5, 10)}

every_strategy = pytest.mark.parametrize("strategy", STRATEGIES)


def score(values, epoch=None):
    distance = (
        (np.log10(values["rate"]) + 2) ** 2 + 9 * (values["share"] - 0.7) ** 2 + (values["depth"] - 13) ** 2 / 30
    )
    return -distance - (values["kind"] != "b")


def new(strategy="aro", seed=0, budget=30, **options):
    return Search(SPACE, budget=budget, seed=seed, given=[DEFAULTS], strategy=STRATEGIES[strategy], **options)


def play(search, workers=1, score=score):
    """Trials advance in a random order. Yields each call that changed the search, as a name and its arguments."""
    rng, reached = np.random.default_rng(0), {}

    def call(name, *arguments, **options):
        getattr(search, name)(*arguments, **options)
        return name, arguments, options

    while not search.finished:
        while len(search.running) < workers and (candidate := search.ask()):
            yield call("start", candidate)
        trial = int(rng.choice(list(search.running)))
        reached[trial] = epoch = next(each for each in search.history.stages if each > reached.get(trial, 0))
        result = score(search.running[trial].values, epoch)
        if epoch == search.epochs:
            yield call("tell", trial, result)
        else:
            yield call("observe", trial, epoch, result)
            if not search.goes_on(trial, epoch):
                yield call("tell", trial, None, epoch, stopped=True)


def results(search, workers=1, score=score):
    """The values of the complete trials."""
    told = [arguments for name, arguments, _ in play(search, workers, score) if name == "tell"]
    return [search.history.candidates[trial].values for trial, fitness, *_ in told if fitness is not None]


def best(search, workers=1, observed=score):
    return max(map(score, results(search, workers, observed)))


@every_strategy
@pytest.mark.parametrize("workers", [1, 16])
def test_the_defaults_come_first_and_the_budget_is_used_without_repeats(strategy, workers):
    search = new(strategy)
    tried = results(search, workers)
    assert search.history.candidates[0].values == DEFAULTS
    assert len({repr(values) for values in tried}) == len(tried) == 30
    assert all(SPACE.encode_known(values) for values in tried)


@every_strategy
def test_replay_restores_the_search_whenever_it_is_first_asked(strategy):
    original, calls = new(strategy, budget=16, **STOPPING), []
    for call in play(original, workers=3):
        calls.append(call)
        if len(calls) % 9 == 0:
            replayed = new(strategy, budget=16, **STOPPING)
            for name, arguments, options in calls:
                getattr(replayed, name)(*arguments, **options)
            assert replayed.ask() == original.ask()
    assert len(calls) > 60


@pytest.mark.parametrize("workers", [1, 4, 16])
def test_each_published_rabbit_moves_from_its_best_known_position(workers):
    search, first, homes = new("aro-paper", budget=60), {}, {}
    for name, (subject, *_), _ in play(search, workers):
        if name == "tell":
            ended = search.history.candidates[subject]
            homes[ended.rabbit] = max(homes.get(ended.rabbit, ended), ended, key=lambda each: score(each.values))
        else:
            first.setdefault(subject.rabbit, subject)
            home = homes.get(subject.rabbit, first[subject.rabbit])
            assert subject.parent == (home.trial if subject.trial >= 6 else None)
    moves = [each.move for each in search.history.candidates]
    assert (moves[:6], set(moves[6:])) == (["given"] + 5 * ["random"], {"detour", "hide"})


def test_each_guided_rabbit_moves_from_a_good_trial_of_its_own():
    search = new(budget=50)
    results(search)
    trials = search.history.candidates
    moved = [each for each in trials if each.parent is not None]
    assert {each.move for each in moved} == {"detour", "hide"}
    assert len({each.rabbit for each in moved}) > 2
    assert all(trials[each.parent].rabbit == each.rabbit for each in moved)
    shortfalls = [
        max(score(own.values) for own in trials[: each.trial] if own.rabbit == each.rabbit)
        - score(trials[each.parent].values)
        for each in moved
    ]
    assert np.median(shortfalls) == 0
    assert max(shortfalls) < 0.5


def test_guidance_beats_the_other_strategies():
    regret = {name: -np.mean([best(new(name, seed, 40)) for seed in range(4)]) for name in STRATEGIES}
    assert regret["aro"] < min(regret["aro-paper"], regret["random"], regret["tpe"]) / 3
    assert regret["tpe"] < regret["random"]


def test_stopping_buys_more_trials_and_a_better_result_within_the_budget():
    stopping, whole = ([new(seed=seed, budget=20, **options) for seed in range(12)] for options in (STOPPING, {}))
    assert sum(map(best, stopping)) > sum(map(best, whole))
    assert all(search.started >= 24 and 19 * 20 < search.spent <= 20 * 20 for search in stopping)


def test_misleading_early_scores_do_not_hide_the_optimum():
    def misleading(values, epoch):
        return score(values) if epoch == 20 else 3 * np.sin(5 * values["share"] + values["depth"])

    stopping = np.mean([best(new(seed=seed, budget=40, **STOPPING), observed=misleading) for seed in range(4)])
    assert stopping > np.mean([best(new("random", seed, 40)) for seed in range(4)]) / 2


def test_the_scale_of_each_stage_changes_no_decision():
    def rescaled(values, epoch):
        return score(values) * 2.0**-epoch

    assert results(new(budget=14, **STOPPING)) == results(new(budget=14, **STOPPING), score=rescaled)


@every_strategy
@pytest.mark.parametrize("fitness", [None, float("nan"), float("inf"), 0.0])
def test_a_search_without_any_signal_still_ends(strategy, fitness):
    search = new(strategy, budget=14, **STOPPING)
    list(play(search, 2, lambda values, epoch: fitness if epoch == 20 else fitness or 0.0))
    assert 13 * 20 < search.spent <= 14 * 20


def test_guided_rabbits_learn_where_trials_diverge():
    def cliff(values, epoch):
        return None if values["rate"] > 0.02 else np.log(values["rate"])

    later = []
    for seed in range(3):
        results(search := new(seed=seed, budget=40), score=cliff)
        later += [cliff(each.values, 1) is None for each in search.history.candidates[20:]]
    assert np.mean(later) < 0.4


@pytest.mark.parametrize("loss", [1e4, 1e30, 1.7e308, float("inf")])
@pytest.mark.parametrize("edge", [0.3, 0.8])
def test_huge_losses_in_part_of_the_space_do_not_blind_the_model(loss, edge):
    def usual(values):
        return score(values | {"share": 0.7})

    def cliff(values, epoch):
        return -loss * values["share"] if values["share"] > edge else usual(values)

    for seed in range(2):
        search = new(seed=seed, budget=20, **STOPPING)
        complete = results(search, score=cliff)
        trials = [each.trial for each in search.history.candidates if each.values in complete]
        assert cliff(search.history.candidates[search.ranked(trials)[0]].values, 20) > usual(DEFAULTS) / 5
        assert search.started > 22


def test_a_space_smaller_than_the_budget_is_tried_whole():
    search = Search(
        Space([Parameter("kind", choices=(1, 2, 3)), Parameter("n", 1, 2, integer=True)]), budget=14, seed=0
    )
    tried = results(search, score=lambda values, epoch: values["kind"])
    assert (len(tried), len({repr(values) for values in tried[:6]})) == (14, 6)


def test_epochs_that_a_trial_leaves_go_to_later_trials():
    search = new(budget=2, epochs=10)
    for trial, cost in enumerate([4, 0, 5, 10]):
        search.start(search.ask())
        search.tell(trial, None, cost)
    assert (search.finished, search.spent) == (True, 20)


def test_a_search_that_release_0_3_0_pickled_goes_on():
    """It maximised x: 11 of 16 trainings had ended, and trial 11 was running."""
    search = pickle.loads((Path(__file__).parents[1] / "fixtures/v3/search.pickle").read_bytes())
    assert (search.stop_epochs, list(search.running)) == ((4, 7), [11])
    list(play(search, score=lambda values, epoch: values["x"]))
    assert search.finished
    assert search.started >= 16
    assert search.history.candidates[search.ranked(range(11))[0]].values["x"] > 0.8
