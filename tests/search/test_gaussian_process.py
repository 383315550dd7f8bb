import numpy as np
import pytest
from scipy.optimize import approx_fprime
from scipy.special import gamma, kv

from aro_cluster.search import gaussian_process
from aro_cluster.search.gaussian_process import Kernel, Points, Posterior, fit_kernel

RNG = np.random.default_rng(0)
FEATURES = RNG.uniform(-0.5, 0.5, (40, 4))
POINTS = Points(np.r_[FEATURES, FEATURES[:15]], np.r_[[-1.0] * 40, [0.0] * 15], np.r_[:40, :15])
TARGETS = np.sin(6 * POINTS.features[:, 0]) + RNG.normal(0, 0.05, 55)
KERNEL = Kernel(np.array([0.3, 1, 1, 2]), 1.3, 0.2, 0.01)


def prior(a, b):
    """From the general Matern form, Rasmussen and Williams eq. 4.14."""
    r = 5**0.5 * np.linalg.norm((a.features[:, None] - b.features) / KERNEL.lengths, axis=2) + 1e-9
    matern = 2**-1.5 / gamma(2.5) * r**2.5 * kv(2.5, r)
    same, gap = a.stage[:, None] == b.stage, abs(a.stage[:, None] - b.stage)
    return 1.3 * matern * np.exp(-0.2 * gap) + 1 + same + 0.5**2 * np.outer(reach(a), reach(b))


def reach(points):
    return (points.features**2).sum(1) - (POINTS.features**2).sum(1).mean()


def test_the_posterior_is_the_conditional_normal():
    asked = Points(RNG.uniform(-0.5, 0.5, (9, 4)), np.zeros(9), None)
    noise = 0.01 * (0.6 * (POINTS.trial[:, None] == POINTS.trial) + 0.4 * np.eye(55))
    gain = prior(asked, POINTS) @ np.linalg.inv(prior(POINTS, POINTS) + noise)
    mean = -0.4 * reach(asked) + gain @ (TARGETS + 0.4 * reach(POINTS))
    deviation = np.sqrt(np.diag(prior(asked, asked) - gain @ prior(POINTS, asked)))
    posterior = Posterior(KERNEL, POINTS, TARGETS)
    np.testing.assert_allclose(posterior.mean(asked.features, 0.0), mean, atol=1e-6)
    np.testing.assert_allclose(posterior.optimistic(asked.features, 0.0, 2, 0.0), mean + 2 * deviation, atol=1e-6)


def test_a_pending_point_lowers_the_doubt_and_leaves_the_mean():
    place = np.full((1, 4), 0.9)
    more = Points(np.r_[POINTS.features, place], np.r_[POINTS.stage, 0], np.r_[POINTS.trial, 99])
    before, after = (Posterior(KERNEL, points, TARGETS) for points in (POINTS, more))
    mean = before.mean(place, 0.0)
    assert after.mean(place, 0.0) == pytest.approx(mean)
    assert after.optimistic(place, 0.0, 1, 0.0) - mean < 0.1 < 1 < before.optimistic(place, 0.0, 1, 0.0) - mean


def test_the_fit_has_the_right_gradient_and_finds_the_axis_that_matters(monkeypatch):
    minimize, errors = gaussian_process.minimize, []

    def checking(function, start, **options):
        at = RNG.normal(0, 0.5, len(start))
        errors.append(abs(function(at)[1] - approx_fprime(at, lambda x: function(x)[0], 1e-6)).max())
        return minimize(function, start, **options)

    monkeypatch.setattr(gaussian_process, "minimize", checking)
    lengths = fit_kernel(POINTS, TARGETS, np.array([0, 1, 2, 2])).lengths
    assert errors[0] < 1e-3
    assert 4 * lengths[0] < lengths[1:].min()
