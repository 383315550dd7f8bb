"""How often a whole search, with its proof, claims a gain: on pure noise, and where one is planted.

python benchmarks/proof.py
"""

import click
import numpy as np
from harness import print_table

from aro_cluster.search.planning import plan_of
from aro_cluster.search.search import Search
from aro_cluster.search.space import Parameter, Space

_SPACE = Space(Parameter(f"x{axis}") for axis in range(10))
_DEFAULTS = _SPACE.decode([0.5] * 10)
_OBJECTIVES = {
    "Pure noise": lambda values: 0,
    "3 sd for any change": lambda values: 3 * (values != _DEFAULTS),
    "3 sd where x0 > 0.6": lambda values: 3 * (values["x0"] > 0.6),
}


def claims_a_gain(objective: str, budget: int, seed: int) -> bool:
    search = Search(_SPACE, budget=budget, seed=seed, given=[_DEFAULTS])
    search.plan(*plan_of(search, budget, 1))
    noise = np.random.default_rng([seed, budget, list(_OBJECTIVES).index(objective)])
    while candidate := search.ask():
        search.start(candidate)
        search.tell(candidate.trial, _OBJECTIVES[objective](candidate.values) + noise.normal())
    return search.proofs[0].verdict().outcome == "better"


@click.command(help=__doc__)
@click.option("--budget", "budgets", multiple=True, type=click.IntRange(8), default=(8, 15, 20, 30, 60))
@click.option("--runs", default=300)
def main(budgets: tuple[int, ...], runs: int) -> None:
    def share(objective: str, budget: int) -> str:
        return f"{np.mean([claims_a_gain(objective, budget, seed) for seed in range(runs)]):.1%}"

    print_table([{"Budget": budget} | {name: share(name, budget) for name in _OBJECTIVES} for budget in budgets])


if __name__ == "__main__":
    main()
