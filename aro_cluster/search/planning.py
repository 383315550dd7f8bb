"""Dividing what is left of the budget, and of the time, between searching and proof."""

import math
from typing import NamedTuple

import numpy as np

from aro_cluster.search.history import History
from aro_cluster.search.proof_size import ProofSize, sizes_for
from aro_cluster.search.search import Search

_FIRST_SHARE, _LATER_SHARE = 0.6, 0.4
"""The most of what is left that goes to a first proof, and to that of an extension."""
_WIDE_GAPS = (18.0, 10.0, 7.0)
"""The gaps from which one, two or three rounds of a proof are nearly sure to do."""
_LEAST_FOR_A_GAP = 5
_HALF_NORMAL = 0.6
"""The standard deviation of the upper half of a standard normal sample."""
_TIME_MARGIN = 1.1


class TimeLeft(NamedTuple):
    """The training that fits before a time limit."""

    slots: int
    epochs: float
    """That each slot can still train."""


def plan_of(
    search: Search, budget: int, final_epochs: int, time: TimeLeft | None = None, slots: int = 1
) -> tuple[int, ProofSize | None]:
    """Returns the arguments of `Search.plan`: the epochs to search in all, and the size of the proof."""
    used = search.committed + search.proof_runs * final_epochs
    unused = left = proof_left = budget * search.epochs - used
    if time:
        left = min(left, int(time.slots * time.epochs))
        proof_left = min(left, time.slots * int(time.epochs // final_epochs) * final_epochs)

    def to_search(proof: ProofSize | None) -> int:
        runs = proof.runs if proof else 0
        epochs = unused - runs * final_epochs
        if time:
            each_slot = time.epochs / _TIME_MARGIN - math.ceil(runs / time.slots) * final_epochs
            epochs = min(epochs, int(time.slots * each_slot) if each_slot >= search.epochs else 0)
        return epochs

    sizes = sizes_for(
        (used + left) / final_epochs,
        known=int(final_epochs == search.epochs),
        slots=time.slots if time else slots,
        patience=0 if time else 1,
    )
    proof = _that_fits(search, sizes, proof_left / final_epochs, search.epochs / final_epochs)
    if proof and proof.known and not search.proofs and to_search(proof) < search.epochs:
        proof = _cut_for(proof, _gap(search.history))
    return search.committed + to_search(proof), proof


def _that_fits(search: Search, sizes: list[ProofSize], left: float, trial: float) -> ProofSize | None:
    """The largest proof that may have its part of what is left. That and a trial count final-length trainings."""
    planned = search.next_proof
    if planned and planned.is_cut and sizes and planned.runs <= left:
        # Scores chose the cut. Another size would have other shares of the error rate, which they must not choose.
        return sizes[-1] if sizes[-1].runs <= left else planned
    room = _LATER_SHARE * left
    if sizes and not search.proofs:
        room = max(_FIRST_SHARE * left, min(sizes[0].runs, left - trial))
    room = max(room, min(planned.runs, left) if planned else 0)
    return next((size for size in reversed(sizes) if size.runs <= room), None)


def _cut_for(proof: ProofSize, gap: float) -> ProofSize:
    """Leaves the search the rounds that so wide a gap will not need."""
    return next((proof.first_rounds(count) for count, wide in enumerate(_WIDE_GAPS, 1) if gap >= wide), proof)


def _gap(history: History) -> float:
    """How far the better half of the trials lies above the defaults, if all of its spread is noise.

    The model's own figure for the noise will not do: from 20 trials it is several times too small.
    """
    final = history.scores()[:, -1]
    is_defaults = np.array([each.move == "given" for each in history.candidates], bool)
    defaults, others = (np.sort(final[rows & np.isfinite(final)]) for rows in (is_defaults, ~is_defaults))
    better = others[-(len(final) // 2) :]
    if len(better) < _LEAST_FOR_A_GAP or not len(defaults):
        return 0.0
    with np.errstate(all="ignore"):
        return float((better.mean() - defaults[-1]) / better.std(ddof=1) * _HALF_NORMAL)
