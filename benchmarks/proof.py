"""How often a whole search claims a gain, and what its proof costs: on pure noise, and where a gain is planted.

python benchmarks/proof.py
python benchmarks/proof.py --budget 30,35 --budget 30,40,50,60
python benchmarks/proof.py --budget 30 --budget 50 --budget 100 --shape hill --gain 7 --gain 14

Gains are in standard deviations of the seed noise. Budgets with commas are a search and its extensions. On noise a
claim after any of them counts, and with a planted gain only a claim after the last. Each cell has the share of
searches that claim a gain, the proofs' share of the cost, and the share spent after the last proof.
"""

import itertools
from typing import NamedTuple

import click
import numpy as np
from harness import print_table

from aro_cluster.search.planning import plan_of
from aro_cluster.search.search import STRATEGIES, Search
from aro_cluster.search.space import Parameter, Space

_SPACE = Space(Parameter(f"x{axis}") for axis in range(10))
_DEFAULTS = _SPACE.decode([0.5] * 10)
_SHAPES = {
    "any": lambda values: values != _DEFAULTS,
    "step": lambda values: values["x0"] > 0.6,
    "hill": lambda values: 1 - 4 * sum((values[f"x{axis}"] - 0.75) ** 2 for axis in range(4)),
}
"""The share of the gain that settings have. The defaults have none."""


class Result(NamedTuple):
    claimed: bool
    proof_share: float
    late_share: float


def play(shape: str, gain: float, budgets: list[int], seed: int, strategy: str) -> Result:
    search = Search(_SPACE, budget=budgets[0], seed=seed, given=[_DEFAULTS], strategy=STRATEGIES[strategy])
    noise, claims, is_proof = np.random.default_rng([seed, budgets[0], list(_SHAPES).index(shape)]), [], []
    for budget in budgets:
        search.plan(*plan_of(search, budget, 1))
        while candidate := search.ask():
            search.start(candidate)
            search.tell(candidate.trial, gain * _SHAPES[shape](candidate.values) + noise.normal())
            is_proof.append(candidate.move == "proof")
            if not search.closed:
                search.plan(*plan_of(search, budget, 1))
        claims.append(bool(verdict := search.verdict()) and verdict.outcome == "better")
    return Result(
        claims[-1] if gain else any(claims), np.mean(is_proof), np.argmax(is_proof[::-1]) / len(is_proof)
    )


@click.command(help=__doc__)
@click.option("--budget", "plans", multiple=True, default=("8", "15", "20", "30", "60"))
@click.option("--runs", default=300)
@click.option("--gain", "gains", multiple=True, type=float, default=(0, 3))
@click.option(
    "--shape", "shapes", multiple=True, type=click.Choice(_SHAPES), default=["step"], help="Where it lies."
)
@click.option("--strategy", type=click.Choice(STRATEGIES), default="aro", help="random is quicker.")
def main(
    plans: tuple[str, ...], runs: int, gains: tuple[float, ...], shapes: tuple[str, ...], strategy: str
) -> None:
    def cell(shape: str, gain: float, plan: str) -> str:
        budgets = list(map(int, plan.split(",")))
        results = [play(shape, gain, budgets, seed, strategy) for seed in range(runs)]
        return " / ".join(f"{share:.1%}" for share in np.mean(results, 0))

    print_table(
        [
            {"Gain": f"{gain:g}, {shape}" if gain else "Pure noise"}
            | {plan: cell(shape, gain, plan) for plan in plans}
            for shape, gain in itertools.product(shapes, gains)
        ]
    )


if __name__ == "__main__":
    main()
