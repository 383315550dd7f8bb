"""From regrets to tables, with the share of a peer's training that we need."""

from collections import defaultdict

import click
import numpy as np
from harness import print_table
from scipy.optimize import isotonic_regression

from tuners.peers import PEERS
from tuners.problems import SUITES

BUDGETS = {4: (25, 50, 100), 16: (50,), 1: (6, 12, 25)}
"""The budgets to compare at, by the number of workers. The recorded suite has one, and the others more."""
LADDER = np.array([1, 4, 6, 9, 12, 18, 25, 35, 50, 70, 100])
_RESAMPLES = 1000

Regrets = dict[str, np.ndarray]
"""For each tuner, a row for each task and a column for each rung of the ladder. Seeds are averaged."""


def _budget_to_reach(curve: np.ndarray, target: float) -> float:
    falling = isotonic_regression(curve, increasing=False).x
    falling = falling[: np.count_nonzero(falling > target + 1e-9) + 1]
    return float(np.exp(np.interp(-target, -falling, np.log(LADDER[: len(falling)]))))


def training_needed(ours: np.ndarray, peer: np.ndarray, budget: int) -> float:
    """Our cost as a share of the peer's, for the lesser of the results that the two have at this budget.

    A peer that stalls is charged only up to there.
    """
    ours, peer = ours[budget >= LADDER], peer[budget >= LADDER]
    target = max(ours[-1], peer[-1])
    return _budget_to_reach(ours, target) / _budget_to_reach(peer, target)


def _with_interval(values: np.ndarray, form: str) -> str:
    """Formats the first value, with the 95% interval of the rest, which are its resamples."""
    low, high = np.percentile(values[1:], [2.5, 97.5])
    return f"{values[0]:{form}} ({low:{form}} to {high:{form}})"


def report(cells: dict[tuple[str, int], Regrets], tasks: int) -> None:
    rng = np.random.default_rng(0)
    resamples = np.vstack([np.arange(tasks), rng.integers(tasks, size=(_RESAMPLES, tasks))])
    regret_rows, share_rows, shares = defaultdict(dict), [], defaultdict(list)
    for (suite, workers), by_tuner in sorted(cells.items(), key=lambda cell: SUITES.index(cell[0][0])):
        means = {name: table[resamples].mean(1) for name, table in by_tuner.items()}
        peers = [name for name in means if name in PEERS]
        for budget in BUDGETS[workers]:
            rung = LADDER.tolist().index(budget)
            for name, curves in means.items():
                regret_rows[suite, name][f"{budget} x {workers}"] = _with_interval(curves[:, rung], ".0f")
            best = [peers[index] for index in np.argmin([means[name][:, rung] for name in peers], 0)]
            row = {"Suite": suite, "Budget x workers": f"{budget} x {workers}", "Best peer": best[0]}
            rivals = {"the best peer": best} | {
                name: [name] * len(best) for name in ("tpe", "ultralytics") if name in peers
            }
            for label, names in rivals.items():
                needed = np.array(
                    [training_needed(means["aro"][n], means[name][n], budget) for n, name in enumerate(names)]
                )
                shares[label].append(needed)
                row[f"To reach {label}"] = _with_interval(needed, ".2f")
            share_rows.append(row)
    click.echo("Regret: 0 is the best setting, and 100 the median random one. 95% intervals resample the tasks.\n")
    print_table([{"Suite": suite, "Tuner": name} | row for (suite, name), row in regret_rows.items()])
    overall = {
        f"To reach {label}": _with_interval(np.exp(np.log(each).mean(0)), ".2f") for label, each in shares.items()
    }
    click.echo("The training that aro needs, as a share of the peer's.\n")
    print_table([*share_rows, dict.fromkeys(share_rows[0], "-") | {"Suite": "geometric mean"} | overall])
