import itertools

import pytest

from aro_cluster.driver.watchdog import Watchdog


def seconds_until_hung(watchdog):
    return next((second for second in range(1, 100_000) if watchdog.tick(1)), None)


def train(watchdog, trial, epochs, length=10):
    watchdog.began(trial, length)
    for seconds in epochs:
        assert not any(watchdog.tick(1) for _ in range(seconds))
        watchdog.heard(trial)


@pytest.mark.parametrize(("epochs", "limit"), [([1, 1], 60), ([20, 150, 20], 1500), ([5000], 50_000)])
def test_a_trial_is_judged_by_its_own_slowest_epoch(epochs, limit):
    train(watchdog := Watchdog(60), 0, epochs)
    assert seconds_until_hung(watchdog) == limit + 1


@pytest.mark.parametrize(("first", "length", "limit"), [(1, 10, 1800), (400, 10, 4000), (400, 30, 12_000)])
def test_before_its_first_epoch_it_is_judged_by_the_others_starts(first, length, limit):
    train(watchdog := Watchdog(60), 0, [first])
    watchdog.forget(0)
    watchdog.began(1, length)
    assert seconds_until_hung(watchdog) == limit + 1


def test_a_driver_that_slept_blames_no_trial():
    train(watchdog := Watchdog(60), 0, [1])
    assert not any(map(watchdog.tick, itertools.repeat(3600, 3)))
