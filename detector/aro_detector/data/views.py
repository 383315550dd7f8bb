"""A view is one augmented copy of the training split. Showing it again spares a frozen backbone its work."""

from statistics import fmean
from typing import NamedTuple

VIEWS_AT_ONCE = 4
"""They take turns, since one that is shown in consecutive epochs is learned by heart."""
_NEW_AT_THE_END = 0.15
"""The share of the epochs that each show a new view. Each repeat costs accuracy, which these win back."""


class View(NamedTuple):
    number: int
    progress: float
    """The share of the training that is done, as a mean over the epochs that show it."""
    oldest: int
    """No later epoch shows a view before this one."""


def view_of(epoch: int, reuse: int, epochs: int) -> View:
    """What an epoch shows, if a new view takes the oldest one's turn every `reuse` epochs."""
    repeating = _repeating(epochs)
    if epoch >= repeating:
        return View(epoch, (epoch + 0.5) / epochs, epoch)
    number = _number(epoch, reuse)
    span = range(number * reuse, min((number + VIEWS_AT_ONCE) * reuse, repeating))
    middle = fmean(each + 0.5 for each in span if _number(each, reuse) == number)
    return View(number, middle / epochs, epoch // reuse - VIEWS_AT_ONCE + 1)


def new_views(reuse: int, epochs: int) -> list[bool]:
    """For each epoch, whether it shows a view for the first time."""
    repeating = _repeating(epochs)
    first_epochs = {_number(epoch, reuse): epoch for epoch in reversed(range(repeating))}
    return [epoch >= repeating or first_epochs[_number(epoch, reuse)] == epoch for epoch in range(epochs)]


def _repeating(epochs: int) -> int:
    return round(epochs * (1 - _NEW_AT_THE_END))


def _number(epoch: int, reuse: int) -> int:
    newest = epoch // reuse
    number = newest - (newest - epoch) % VIEWS_AT_ONCE
    return number if number >= 0 else epoch % (newest + 1)
