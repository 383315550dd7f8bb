import numpy as np
import pytest
from scipy import stats

from aro_cluster.search.search import Search
from aro_cluster.search.space import Parameter, Space
from aro_cluster.search.stopping import ranks_trials
from aro_cluster.search.strategy import random_search


def after(early, final):
    """A search whose trials had these scores at the stop epoch, and at the end."""
    search = Search(Space([Parameter("x")]), budget=99, seed=0, strategy=random_search, epochs=9, stop_epochs=[4])
    for trial, (first, last) in enumerate(zip(early, final, strict=True)):
        search.start(search.ask())
        search.observe(trial, 4, first)
        search.tell(trial, last)
    return search


def test_an_epoch_ranks_trials_if_spearmans_correlation_is_high_and_beyond_chance():
    rng = np.random.default_rng(0)
    for count in rng.integers(5, 25, 60):
        early = rng.normal(size=count).round(1)
        final = (early + rng.normal(size=count)).round(1)
        correlation = stats.spearmanr(early, final).statistic
        shown = correlation > 0.5 and stats.norm.sf(correlation * np.sqrt(count - 1)) < 0.05
        assert ranks_trials(after(early, final).history, 0) == shown


@pytest.mark.parametrize(
    ("early", "final"),
    [([], []), ([1, 2, 3], [1, 2, 3]), ([0] * 8, range(8)), (range(8), range(8, 0, -1)), (range(8), [None] * 8)],
)
def test_no_trial_stops_at_an_epoch_that_has_not_ranked_trials(early, final):
    search = after(early, final)
    search.start(candidate := search.ask())
    search.observe(candidate.trial, 4, -100)
    assert search.goes_on(candidate.trial, 4)
