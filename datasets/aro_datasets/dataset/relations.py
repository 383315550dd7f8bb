"""Finds related images: copies, frames of one sequence, and pictures that look alike.

An image is known by its index. A link joins two images, and its weight says how much of a leak it is to put them
in different splits.
"""

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import scipy.special
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from aro_datasets.dataset.checked_images import CheckedImage
from aro_datasets.dataset.file_names import Numbering, names_of, numberings
from aro_datasets.dataset.thumbnails import Floats, Indices, Thumbnails

CERTAIN = 1.0
"""Copies, and frames that hardly differ."""
IN_VIDEO = 0.75
"""Consecutive frames of what is certainly a video, though the two differ."""
LIKELY = 0.5
"""Frames of what looks like a video."""
POSSIBLE = 0.02
"""Pictures that are somewhat alike, and frames on both sides of a change of scene."""
NUMBERED = 0.003
"""Images with consecutive numbers, which nothing shows to be a video."""

_SAME_PICTURE, _SIMILAR_PICTURE, _SAME_SCENE = 0.8, 0.55, 0.35
"""Values of `_likeness`."""
_CLOSE, _VERY_CLOSE = 0.25, 0.1
"""A step is close if at most this share of the dataset's pairs are closer."""
_SCENE_CHANGE = 3
"""A step that is this many times as long as all four around it begins a new scene."""
_RANDOM_PAIRS = 2000
_SEARCHES = 8


class Links(NamedTuple):
    """Weighted pairs of images."""

    first: Indices
    second: Indices
    weight: Floats

    def where(self, chosen: NDArray[np.bool_] | Indices) -> "Links":
        return Links(self.first[chosen], self.second[chosen], self.weight[chosen])

    def components(self, count: int) -> Indices:
        """Numbers the images, so that those which links connect have the same number."""
        graph = coo_array((self.weight, (self.first, self.second)), shape=(count, count))
        return np.asarray(connected_components(graph, directed=False)[1], np.intp)


class Relations:
    def __init__(self, images: Sequence[CheckedImage]) -> None:
        self._pictures = Thumbnails(image.thumbnail for image in images)
        first, second = _random_pairs(len(images))
        self._random_distances = np.sort(self._pictures.distances(first, second))
        # A fixed camera, or text laid over the picture, raises all correlations.
        self._usual_correlation = float(np.clip(np.median(self._pictures.correlations(first, second)), 0, 0.9))
        names = names_of([image.path for image in images])
        self._by_content = numbered(image.digest for image in images)
        self._by_source = numbered(name if name.is_copy else index for index, name in enumerate(names))
        self._steps = _joined(map(self._link_frames, numberings(names)))

    def copies(self, among: Indices) -> Links:
        """Links identical files, and Roboflow's copies of one source. The links hold places in `among`."""
        parts = []
        for sets in (self._by_content, self._by_source):
            _, first_member, own_set = np.unique(sets[among], return_index=True, return_inverse=True)
            parts.append(Links(first_member[own_set], np.arange(len(among)), np.full(len(among), CERTAIN)))
        links = _joined(parts)
        return links.where(links.first != links.second)

    def links(self, among: Indices) -> Links:
        """Returns enough links to connect all related images, the strongest first. They hold places in `among`."""
        place_of = np.full(len(self._pictures), -1)
        place_of[among] = np.arange(len(among))
        steps = Links(place_of[self._steps.first], place_of[self._steps.second], self._steps.weight)
        steps = steps.where((steps.first >= 0) & (steps.second >= 0))
        copies = self.copies(among)
        others = self._add_similar_pictures(steps, copies, among, place_of)
        return _joined([copies, self._strongest_first(others, among)])

    def relatives(self, images: Indices, others: Indices, groups: Indices | None) -> Indices:
        """Finds for each of `images` one of `others` that is certainly related to it, or -1.

        With `groups`, only copies and images of one group are related.
        """
        found = self._relatives_by_picture(images, others) if groups is None else np.full(len(groups), -1)
        # Better evidence comes later, and overwrites.
        for sets in (groups, self._by_source, self._by_content):
            if sets is not None:
                member = np.full(len(sets), -1)
                member[sets[others]] = others
                found = np.where(member[sets] >= 0, member[sets], found)
        return found[images]

    def _relatives_by_picture(self, images: Indices, others: Indices) -> Indices:
        """Finds near-duplicates and neighbouring frames across the two sides. The result covers all images."""
        found = np.full(len(self._pictures), -1)
        is_other = np.isin(np.arange(len(found)), others)
        among = np.concatenate([images, others])
        for seed in range(1 if Thumbnails.is_exact(len(among)) else _SEARCHES // 2):
            matches = self._pictures.best_matches(among, is_other.astype(np.intp), seed)
            same = self._likeness(matches.correlation) >= _SAME_PICTURE
            found[matches.image[same]] = matches.other[same]
        steps = self._steps.where(self._steps.weight == CERTAIN)
        for frame, neighbour in ((steps.first, steps.second), (steps.second, steps.first)):
            found[frame[is_other[neighbour]]] = neighbour[is_other[neighbour]]
        return found

    def _add_similar_pictures(self, links: Links, copies: Links, among: Indices, place_of: Indices) -> Links:
        """Links each image to its best match that is not yet connected to it, and repeats (Boruvka's method)."""
        connected, series = copies.components(len(among)), links.components(len(among))
        is_video = False
        for seed in range(_SEARCHES):
            image, other, correlation = self._pictures.best_matches(among, connected[place_of], seed)
            image, other = place_of[image], place_of[other]
            likeness = self._likeness(correlation)
            similar = (likeness >= _SIMILAR_PICTURE) | (correlation >= _SAME_PICTURE)
            if seed == 0 and similar.mean() >= 0.5:
                is_video = True
                # Under a fixed camera the next frame is no closer than any other, so its number must tell.
                links = links._replace(weight=np.where(links.weight == NUMBERED, LIKELY, links.weight))
            weight = np.zeros(len(image))
            weight[similar | (is_video & (likeness >= _SAME_SCENE))] = POSSIBLE
            weight[is_video & similar & (series[image] != series[other])] = LIKELY
            weight[likeness >= _SAME_PICTURE] = CERTAIN
            links = _joined([links, Links(image, other, weight).where(weight > 0)])

            before = connected
            connected = _joined([copies, links.where(links.weight >= LIKELY)]).components(len(among))
            all_connected, none_joined = not connected.any(), connected.max() == before.max()
            if all_connected or (none_joined and Thumbnails.is_exact(len(among))):
                break
        return links

    def _likeness(self, correlation: Floats) -> Floats:
        """Rescales correlations, so that the dataset's usual one is 0 and a perfect one is 1."""
        return (correlation - self._usual_correlation) / (1 - self._usual_correlation)

    def _strongest_first(self, links: Links, among: Indices) -> Links:
        """Sorts links by weight and then by distance, and keeps the first of each pair of images."""
        distances = self._pictures.distances(among[links.first], among[links.second])
        links = links.where(np.lexsort([distances, -links.weight]))
        pairs = np.minimum(links.first, links.second) * len(among) + np.maximum(links.first, links.second)
        return links.where(np.sort(np.unique(pairs, return_index=True)[1]))

    def _link_frames(self, numbering: Numbering) -> Links:
        """Links each numbered image to the next, the more strongly the surer it is that they are from a video."""
        first, second, in_series = map(np.array, zip(*numbering.steps, strict=True))
        distance = self._pictures.distances(first, second)
        share_closer = np.searchsorted(self._random_distances, distance, "right") / _RANDOM_PAIRS
        very_close, looks_like_video = share_closer < _VERY_CLOSE, _mostly_close(share_closer)
        same_scene = self._likeness(self._pictures.correlations(first, second)) >= _SAME_SCENE
        certain = looks_like_video & very_close & (numbering.named_as_video | same_scene)
        if numbering.named_as_video or certain.mean() >= 0.5:
            usual = IN_VIDEO
        else:
            usual = LIKELY if looks_like_video else NUMBERED
        weak = min(usual, POSSIBLE)
        weight = np.where(certain, CERTAIN, usual)
        weight[_changes_scene(distance) & ~very_close] = weak
        weight[~in_series] = np.where(very_close[~in_series], weak, 0)
        return Links(first, second, weight).where(weight > 0)


def _random_pairs(count: int) -> tuple[Indices, Indices]:
    random = np.random.default_rng(0)
    first = random.integers(count, size=_RANDOM_PAIRS)
    return first, (first + random.integers(1, max(count, 2), _RANDOM_PAIRS)) % count


def _mostly_close(share_closer: Floats) -> bool:
    """Whether half of the steps are close, and more than chance would give (a binomial test at 1%)."""
    close, count = int((share_closer < _CLOSE).sum()), len(share_closer)
    return bool(2 * close >= count and scipy.special.bdtrc(close - 1, count, _CLOSE) < 0.01)


def _changes_scene(distance: Floats) -> NDArray[np.bool_]:
    """Marks the steps that are far longer than the two before and the two after."""
    count, padded = len(distance), np.pad(distance, 2)
    longest_around = np.max([padded[shift : shift + count] for shift in (0, 1, 3, 4)], 0)
    return np.asarray((distance > _SCENE_CHANGE * longest_around) & (count > 2))


def numbered(keys: Iterable[Hashable]) -> Indices:
    """Numbers the keys from 0, giving equal keys the same number."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.intp)


def _joined(parts: Iterable[Links]) -> Links:
    empty = Links(np.empty(0, np.intp), np.empty(0, np.intp), np.empty(0))
    return Links(*map(np.concatenate, zip(empty, *parts, strict=True)))
