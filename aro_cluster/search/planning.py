"""Dividing what is left of the budget, and of the time, between searching and proof."""

import math
from typing import NamedTuple

from aro_cluster.search.proof import SMALLEST_PROOF, proof_size
from aro_cluster.search.proof_size import ProofSize
from aro_cluster.search.search import Search

_PROOF_SHARE = 0.6
"""The most of an extension that goes to its proof."""
_TIME_MARGIN = 1.1


class TimeLeft(NamedTuple):
    """The training that fits before a time limit."""

    slots: int
    epochs: float
    """That each slot can still train."""


def plan_of(
    search: Search, budget: int, final_epochs: int, time: TimeLeft | None = None
) -> tuple[int, ProofSize | None]:
    """Returns the arguments of `Search.plan`: the epochs to search in all, and the size of the proof."""
    used = search.committed + search.proof_runs * final_epochs
    left = proof_left = budget * search.epochs - used
    if time:
        left = min(left, int(time.slots * time.epochs))
        proof_left = min(left, time.slots * int(time.epochs // final_epochs) * final_epochs)
    fits = proof_left / final_epochs
    room = max(
        _PROOF_SHARE * fits,
        min(SMALLEST_PROOF.runs, fits - search.epochs / final_epochs),
        min(search.next_proof.runs, fits) if search.next_proof else 0,
    )
    proof = proof_size((used + left) / final_epochs, room)
    runs = proof.runs if proof else 0
    to_search = budget * search.epochs - used - runs * final_epochs
    if time:
        each_slot = time.epochs / _TIME_MARGIN - math.ceil(runs / time.slots) * final_epochs
        to_search = min(to_search, int(time.slots * each_slot) if each_slot >= search.epochs else 0)
    return search.committed + to_search, proof
