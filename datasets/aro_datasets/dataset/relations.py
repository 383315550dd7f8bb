"""Which images are related: copies, frames of one sequence, and pictures that look alike."""

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import scipy.special
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from aro_datasets.dataset.checked_images import CheckedImage
from aro_datasets.dataset.file_names import Step, names_of, steps_by_pattern
from aro_datasets.dataset.thumbnails import Floats, Indices, Thumbnails

# A link's weight is how much of a leak it is to put its two images on different sides.
CERTAIN = 1.0
IN_VIDEO = 0.75
"""Consecutive frames of what is certainly footage, though the two differ."""
LIKELY = 0.5
POSSIBLE = 0.02
NUMBERED = 0.003
"""Images with consecutive numbers, which nothing shows to be footage."""

_SAME_PICTURE, _SIMILAR_PICTURE, _SAME_SCENE = 0.8, 0.55, 0.35
"""Correlations, on a scale from the dataset's typical one (0) to 1."""
_CLOSE, _VERY_CLOSE = 0.25, 0.1
"""A step is close if at most this share of the dataset's pairs are closer."""
_SCENE_CHANGE = 3
"""Times the distance of the steps around it."""
_RANDOM_PAIRS = 2000
_SEARCHES = 8


class Links(NamedTuple):
    """Pairs of images."""

    first: Indices
    second: Indices
    weight: Floats

    def where(self, chosen: NDArray[np.bool_] | Indices) -> "Links":
        return Links(self.first[chosen], self.second[chosen], self.weight[chosen])

    def components(self, count: int) -> Indices:
        """A number for each image, the same for those that links connect."""
        graph = coo_array((self.weight, (self.first, self.second)), shape=(count, count))
        return np.asarray(connected_components(graph, directed=False)[1], np.intp)


class Relations:
    """Images are known by their place in the list."""

    def __init__(self, images: Sequence[CheckedImage]) -> None:
        self._pictures = Thumbnails(image.thumbnail for image in images)
        count, random = len(images), np.random.default_rng(0)
        first = random.integers(count, size=_RANDOM_PAIRS)
        second = (first + random.integers(1, max(count, 2), _RANDOM_PAIRS)) % count
        self._distances = np.sort(self._pictures.distances(first, second))
        # A fixed camera, or text laid over the picture, raises all correlations.
        self._typical = float(np.clip(np.median(self._pictures.correlations(first, second)), 0, 0.9))
        names = names_of([image.path for image in images])
        self._copies = [
            numbered(image.digest for image in images),
            numbered(name if name.is_copy else index for index, name in enumerate(names)),
        ]
        self._steps = _joined(self._weighed(steps, named) for named, steps in steps_by_pattern(names))

    def copies(self, among: Indices) -> Links:
        """Links identical files, and Roboflow's copies of one source. Images are numbered as in `among`."""
        parts = []
        for sets in self._copies:
            _, first, inverse = np.unique(sets[among], return_index=True, return_inverse=True)
            parts.append(Links(first[inverse], np.arange(len(among)), np.full(len(among), CERTAIN)))
        links = _joined(parts)
        return links.where(links.first != links.second)

    def links(self, among: Indices) -> Links:
        """Enough to connect all that is related, the strongest first. Images are numbered as in `among`."""
        number = np.full(len(self._pictures), -1)
        number[among] = np.arange(len(among))
        steps = Links(number[self._steps.first], number[self._steps.second], self._steps.weight)
        copies, steps = self.copies(among), steps.where((steps.first >= 0) & (steps.second >= 0))
        return _joined([copies, self._in_order(self._with_alike(steps, copies, among, number), among)])

    def relatives(self, images: Indices, others: Indices, groups: Indices | None) -> Indices:
        """For each of `images`, one of `others` that is certainly related to it, or -1.

        With `groups`, only those and the copies count.
        """
        side, found = np.zeros(len(self._pictures), np.intp), np.full(len(self._pictures), -1)
        side[images], side[others] = 1, 2
        if groups is None:
            among = np.concatenate([images, others])
            for seed in range(1 if Thumbnails.is_exact(len(among)) else _SEARCHES // 2):
                matches = self._pictures.best_matches(among, side, seed)
                same = self._likeness(matches.correlation) >= _SAME_PICTURE
                found[matches.image[same]] = matches.other[same]
            steps = self._steps.where(self._steps.weight == CERTAIN)
            for image, other in ((steps.first, steps.second), (steps.second, steps.first)):
                found[image[side[other] == 2]] = other[side[other] == 2]
        for sets in reversed(self._copies if groups is None else [*self._copies, groups]):
            member = np.full(len(sets), -1)
            member[sets[others]] = others
            found = np.where(member[sets] >= 0, member[sets], found)
        return found[images]

    def _with_alike(self, links: Links, copies: Links, among: Indices, number: Indices) -> Links:
        """Each search links an image to its best match that is not yet connected to it, as in Boruvka's method."""
        sets, is_footage, series = copies.components(len(among)), False, links.components(len(among))
        for seed in range(_SEARCHES):
            image, other, correlation = self._pictures.best_matches(among, sets[number], seed)
            likeness = self._likeness(correlation)
            similar = (likeness >= _SIMILAR_PICTURE) | (correlation >= _SAME_PICTURE)
            if not seed and (is_footage := similar.mean() >= 0.5):
                # Under a fixed camera the next frame is no closer than any other, so its number must tell.
                links = links._replace(weight=np.where(links.weight == NUMBERED, LIKELY, links.weight))
            apart = series[number[image]] != series[number[other]]
            weight = np.select(
                [likeness >= _SAME_PICTURE, is_footage & similar & apart],
                [CERTAIN, LIKELY],
                POSSIBLE * (similar | (is_footage & (likeness >= _SAME_SCENE))),
            )
            links = _joined([links, Links(number[image], number[other], weight).where(weight > 0)])
            known = _joined([copies, links.where(links.weight >= LIKELY)])
            before, sets = sets, known.components(len(among))
            if not sets.any() or (sets.max() == before.max() and Thumbnails.is_exact(len(among))):
                break
        return links

    def _likeness(self, correlation: Floats) -> Floats:
        return (correlation - self._typical) / (1 - self._typical)

    def _in_order(self, links: Links, among: Indices) -> Links:
        """Each pair once, by weight and then by distance."""
        distances = self._pictures.distances(among[links.first], among[links.second])
        links = links.where(np.lexsort([distances, -links.weight]))
        pairs = np.minimum(links.first, links.second) * len(among) + np.maximum(links.first, links.second)
        return links.where(np.sort(np.unique(pairs, return_index=True)[1]))

    def _weighed(self, steps: list[Step], named_as_video: bool) -> Links:
        """Numbered images are footage if their names say so, or if most are close to the next."""
        first, second, in_series = map(np.array, zip(*steps, strict=True))
        distance = self._pictures.distances(first, second)
        closer = np.searchsorted(self._distances, distance, "right") / _RANDOM_PAIRS
        close, count = int((closer < _CLOSE).sum()), len(steps)
        looks_like_video = 2 * close >= count and scipy.special.bdtrc(close - 1, count, _CLOSE) < 0.01
        around = np.pad(distance, 2)
        usual = np.max([around[shift : shift + count] for shift in (0, 1, 3, 4)], 0)
        new_scene = (closer >= _VERY_CLOSE) & (distance > _SCENE_CHANGE * usual) & (count > 2)
        same_scene = self._likeness(self._pictures.correlations(first, second)) >= _SAME_SCENE
        certain = looks_like_video & (closer < _VERY_CLOSE) & (named_as_video | same_scene)
        least = IN_VIDEO if named_as_video or certain.mean() >= 0.5 else LIKELY if looks_like_video else NUMBERED
        weight = np.where(certain, CERTAIN, least)
        weight[new_scene] = min(least, POSSIBLE)
        weight[~in_series] = np.where(closer < _VERY_CLOSE, min(least, POSSIBLE), 0)[~in_series]
        return Links(first, second, weight).where(weight > 0)


def numbered(keys: Iterable[Hashable]) -> Indices:
    """A number for each key, the same for equal ones."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.intp)


def _joined(parts: Iterable[Links]) -> Links:
    empty = Links(np.empty(0, np.intp), np.empty(0, np.intp), np.empty(0))
    return Links(*map(np.concatenate, zip(empty, *parts, strict=True)))
