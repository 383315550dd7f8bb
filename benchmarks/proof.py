"""How often a whole search, with its proof, claims a gain: on pure noise, and where one is planted.

python benchmarks/proof.py
python benchmarks/proof.py --budget 30,35 --budget 30,35,40,45,50,55

Budgets with commas are a search and its extensions. On noise a claim after any of them counts, and with a
planted gain only a claim after the last.
"""

import click
import numpy as np
from harness import print_table

from aro_cluster.search.planning import plan_of
from aro_cluster.search.search import STRATEGIES, Search
from aro_cluster.search.space import Parameter, Space

_SPACE = Space(Parameter(f"x{axis}") for axis in range(10))
_DEFAULTS = _SPACE.decode([0.5] * 10)
_OBJECTIVES = {
    "Pure noise": lambda values: 0,
    "3 sd for any change": lambda values: 3 * (values != _DEFAULTS),
    "3 sd where x0 > 0.6": lambda values: 3 * (values["x0"] > 0.6),
}


def claims(objective: str, budgets: list[int], seed: int, strategy: str) -> list[bool]:
    """Whether a gain is claimed, after each budget."""
    search = Search(_SPACE, budget=budgets[0], seed=seed, given=[_DEFAULTS], strategy=STRATEGIES[strategy])
    noise, found = np.random.default_rng([seed, budgets[0], list(_OBJECTIVES).index(objective)]), []
    for budget in budgets:
        search.plan(*plan_of(search, budget, 1))
        while candidate := search.ask():
            search.start(candidate)
            search.tell(candidate.trial, _OBJECTIVES[objective](candidate.values) + noise.normal())
        found.append(bool(verdict := search.verdict()) and verdict.outcome == "better")
    return found


@click.command(help=__doc__)
@click.option("--budget", "plans", multiple=True, default=("8", "15", "20", "30", "60"))
@click.option("--runs", default=300)
@click.option("--objective", "objectives", multiple=True, type=click.Choice(_OBJECTIVES), default=[*_OBJECTIVES])
@click.option("--strategy", type=click.Choice(STRATEGIES), default="aro", help="random is quicker.")
def main(plans: tuple[str, ...], runs: int, objectives: tuple[str, ...], strategy: str) -> None:
    def share(objective: str, plan: str) -> str:
        found = np.array(
            [claims(objective, list(map(int, plan.split(","))), seed, strategy) for seed in range(runs)]
        )
        return f"{np.mean(found.any(1) if objective == 'Pure noise' else found[:, -1]):.1%}"

    print_table([{"Budget": plan} | {name: share(name, plan) for name in objectives} for plan in plans])


if __name__ == "__main__":
    main()
