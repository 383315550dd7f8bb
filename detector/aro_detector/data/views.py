"""A view is one augmented copy of the training split. Showing it again spares a frozen backbone its work."""

from typing import NamedTuple

VIEWS_AT_ONCE = 4
"""They take turns, since one that is shown in consecutive epochs is learned by heart."""


class View(NamedTuple):
    number: int
    middle: float
    """Of the epochs in which it takes turns."""
    oldest: int
    """No later epoch shows a view before this one."""


def view_of(epoch: int, reuse: int) -> View:
    """What an epoch shows, if a new view takes the oldest one's turn every `reuse` epochs."""
    newest = epoch // reuse
    number = newest - (newest - epoch) % VIEWS_AT_ONCE
    if number < 0:
        number = epoch % (newest + 1)
    return View(number, (number + VIEWS_AT_ONCE / 2) * reuse, newest - VIEWS_AT_ONCE + 1)
