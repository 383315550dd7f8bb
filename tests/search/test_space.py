from collections import Counter

import numpy as np
import pytest

from aro_cluster.search.space import Parameter

GRID = (np.arange(6000) + 0.5) / 6000


@pytest.mark.parametrize(
    "parameter",
    [
        Parameter("x", -3, 7),
        Parameter("x", 1e-5, 0.1, log=True),
        Parameter("x", -2, 9, integer=True),
        Parameter("x", 1, 512, log=True, integer=True),
        Parameter("x", 0.25, 2, step=0.25),
        Parameter("x", choices=("a", None, 3)),
    ],
)
def test_every_position_gives_a_value_that_survives_the_round_trip(parameter):
    for unit in [0.0, 1.0, *np.random.default_rng(0).random(200)]:
        value = parameter.decode(unit)
        assert 0 <= parameter.encode(value) <= 1
        assert parameter.decode(parameter.encode(value)) == pytest.approx(value)
        assert parameter.choices or type(value) is (int if parameter.integer else float)


def test_a_log_scale_puts_the_geometric_mean_in_the_middle():
    assert Parameter("x", 1e-4, 1.0, log=True).decode(0.5) == pytest.approx(1e-2)


@pytest.mark.parametrize("parameter", [Parameter("x", 1, 3, integer=True), Parameter("x", choices=(1, 2, 3))])
def test_discrete_values_get_equal_shares(parameter):
    assert Counter(map(parameter.decode, GRID)) == {1: 2000, 2: 2000, 3: 2000}


@pytest.mark.parametrize("fields", [{"low": 2}, {"log": True}, {"high": float("inf")}, {"choices": ()}])
def test_impossible_parameters_are_refused(fields):
    with pytest.raises(ValueError, match="depth"):
        Parameter("depth", **fields)
