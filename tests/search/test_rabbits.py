import numpy as np
import pytest

from aro_cluster.search.rabbits import RabbitSearch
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


def score(values):
    distance = (
        (np.log10(values["rate"]) + 2) ** 2 + 9 * (values["share"] - 0.7) ** 2 + (values["depth"] - 13) ** 2 / 30
    )
    return -distance - (values["kind"] != "b")


def new(seed=0, budget=60, **options):
    return RabbitSearch(SPACE, budget=budget, population=6, seed=seed, given=[DEFAULTS], **options)


def play(search, workers=1, order=0):
    """Trials end in a random order. Yields ("start" or "end", candidate)."""
    rng = np.random.default_rng(order)
    while not search.finished:
        while len(search.running) < workers and (candidate := search.ask()):
            search.start(candidate)
            yield "start", candidate
        assert len(search.running) == workers or search.started == search.budget
        candidate = search.running[rng.choice(list(search.running))]
        search.tell(candidate.trial, score(candidate.values))
        yield "end", candidate


def started(search, workers=1):
    return [candidate for event, candidate in play(search, workers) if event == "start"]


@pytest.mark.parametrize("workers", [1, 4, 16])
def test_each_rabbit_moves_from_its_best_known_position(workers):
    first, best, moves = {}, {}, []
    for event, candidate in play(new(), workers):
        rabbit = candidate.rabbit
        first.setdefault(rabbit, candidate)
        if event == "end":
            best[rabbit] = max(best.get(rabbit, candidate), candidate, key=lambda each: score(each.values))
        else:
            moves.append(candidate.move)
            assert candidate.parent == (best.get(rabbit, first[rabbit]).trial if candidate.trial >= 6 else None)
    assert first[0].values == DEFAULTS
    assert moves[:6] == ["given"] + 5 * ["random"]
    assert (len(moves), set(moves[6:])) == (60, {"detour", "hide"})


def test_half_of_all_moves_are_detours_and_most_come_early():
    search, moves = new(budget=3006), []
    while candidate := search.ask():  # No results: converged rabbits would repeat values, and draw again.
        search.start(candidate)
        moves.append(candidate.move)
    detours = np.array(moves[6:]) == "detour"
    assert detours.mean() == pytest.approx(0.52, abs=0.03)
    assert detours[:500].mean() > 0.7 > 0.2 > detours[-500:].mean()


def test_replay_restores_the_search():
    original, replayed = new(), new()
    for event, candidate in play(original, workers=4):
        if event == "start":
            replayed.start(candidate)
        else:
            replayed.tell(candidate.trial, score(candidate.values))
        assert replayed.ask() == original.ask()


def test_a_long_search_beats_random_sampling():
    ours = [max(score(each.values) for each in started(new(seed, 300))) for seed in range(10)]
    random = [
        max(score(SPACE.decode(x)) for x in np.random.default_rng(seed).random((300, 4))) for seed in range(10)
    ]
    assert np.median(ours) > np.median(random) / 2  # Both are negative, and the optimum is 0.


def test_no_values_are_tried_twice_while_others_remain():
    assert len({repr(each.values) for each in started(new(budget=200))}) == 200


@pytest.mark.parametrize("fitness", [None, float("nan"), float("inf")])
def test_a_trial_without_a_result_never_becomes_a_home(fitness):
    search = new()
    for trial in range(12):
        search.start(search.ask())
        search.tell(trial, 0.0 if trial < 6 else fitness)
    assert search.ask().parent == 0


def test_epochs_that_a_trial_leaves_go_to_later_trials():
    search = new(budget=2, trial_cost=10)
    for trial, cost in enumerate([4, 0, 5, 10]):
        search.start(search.ask())
        search.tell(trial, None, cost)
    assert (search.finished, search.spent) == (True, 20)
