"""Our search beside other tuners, on simulated trainings. Peers' results are cached.

\b
    python benchmarks/search.py --lcbench yahpo_data/lcbench
    python benchmarks/search.py --suite recorded

The recorded suite is built from the table of real trainings, and plays the staged search with each dataset
left out of its prior.
"""

import os
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"  # Each core plays its own matches.

import click
import numpy as np
from table.rows import DATASETS
from tuners.comparison import BUDGETS, LADDER, Regrets, report
from tuners.ours import VARIANTS
from tuners.peers import PEERS
from tuners.problems import RECORDED, SIMULATED, SUITES, TASKS
from tuners.results import Match, PeerCache, play


def matches(
    suites: list[str], tasks: range, peers: list[str], variants: list[str], many: bool, seeds: int, gp_seeds: int
) -> list[Match]:
    found, is_recorded = [], RECORDED in suites
    for workers in (1,) if is_recorded else (4, 16) if many else (4,):
        budgets = BUDGETS[workers]
        plays = {name: [max(budgets)] for name in peers} | dict.fromkeys(() if is_recorded else variants, budgets)
        plays["aro"] = LADDER[max(budgets) >= LADDER].tolist()
        found += [
            Match(name, suite, task, workers, budget, seed)
            for name, own in plays.items()
            for seed in range(gp_seeds if name.startswith("gp") else seeds)
            for suite in suites
            for task in tasks
            for budget in own
        ]
    return found


def regrets(todo: list[Match], cache: PeerCache, lcbench: Path, jobs: int) -> dict[tuple[str, int], Regrets]:
    """By suite and workers."""
    results = {match: cache.get(match) for match in todo}
    missing = [match for match, found in results.items() if found is None]
    with ProcessPoolExecutor(jobs) as pool:
        for match, found in zip(missing, pool.map(partial(play, lcbench=lcbench), missing), strict=True):
            results[match] = found
            if match.tuner in PEERS:
                cache.add(match, found)
    samples = defaultdict(lambda: defaultdict(lambda: defaultdict(lambda: [[] for _ in LADDER])))
    for match, found in results.items():
        for rung, scores in zip(LADDER, samples[match.suite, match.workers][match.tuner][match.task], strict=True):
            if found[0][0] <= rung <= match.budget:
                scores.append([regret for cost, regret in found if cost <= rung][-1])
    return {
        cell: {
            name: np.array([[np.mean(scores or np.nan) for scores in rungs] for rungs in by_task.values()])
            for name, by_task in by_tuner.items()
        }
        for cell, by_tuner in samples.items()
    }


@click.command(help=__doc__)
@click.option("--lcbench", type=click.Path(exists=True, path_type=Path), help="YAHPO Gym's folder of that name.")
@click.option("--suite", "suites", multiple=True, type=click.Choice(SUITES), default=SIMULATED)
@click.option("--variant", "variants", multiple=True, type=click.Choice(VARIANTS), default=VARIANTS)
@click.option("--peer", "peers", multiple=True, type=click.Choice(PEERS), default=PEERS)
@click.option("--tasks", "part", type=click.Choice(list(TASKS)), default="report")
@click.option("--first", type=int, help="Only this many of the tasks.")
@click.option("--many/--few", default=True, help="Whether the simulated suites are also played with 16 workers.")
@click.option("--seeds", default=4)
@click.option("--gp-seeds", default=1, help="GPSampler takes most of the time.")
@click.option("--cache", type=click.Path(path_type=Path), default=Path(__file__).parent / "tuners/peers.jsonl")
@click.option("--jobs", type=int, help="By default, one for each core.")
def main(lcbench: Path, part: str, first: int | None, cache: Path, jobs: int, **chosen: object) -> None:
    if not lcbench and any(suite.startswith("lcbench") for suite in chosen["suites"]):
        raise click.UsageError("The LCBench suites need --lcbench.")
    if RECORDED in chosen["suites"] and len(chosen["suites"]) > 1:
        raise click.UsageError("The recorded suite has its own tasks and budgets, so it runs alone.")
    tasks = (range(len(DATASETS)) if RECORDED in chosen["suites"] else TASKS[part])[:first]
    report(regrets(matches(tasks=tasks, **chosen), PeerCache(cache), lcbench, jobs), len(tasks))


if __name__ == "__main__":
    main()
