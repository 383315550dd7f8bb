"""Choosing the images to hold out, so that related ones stay together and each class is on both sides."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.cluster.hierarchy import DisjointSet
from scipy.sparse import coo_array, csr_array

from aro_datasets.dataset.checked_images import CheckedImage
from aro_datasets.dataset.relations import IN_VIDEO, LIKELY, NUMBERED, POSSIBLE, Links
from aro_datasets.dataset.thumbnails import Indices

Mask = NDArray[np.bool_]

SHARE = 0.2
_LEAST_SHARE, _MOST_SHARE = 0.1, 0.5
"""Past these, cutting a sequence is better than holding out whole ones."""
_PIECE_SHARES = (0.3, 0.22, 0.15, 0.08, 0.04)
_MOST_TRIES, _GROUPS_TRIED = 48, 4000
_GOOD_ENOUGH = 0.03


def groupings(images: Sequence[CheckedImage], links: Links) -> Iterator[Indices]:
    """Ways to group the images, from all that may be related down to pieces of a sequence."""
    count = len(images)
    for least in (NUMBERED, POSSIBLE, LIKELY):
        yield (groups := links.where(links.weight >= least).components(count))
    if np.bincount(groups).max() > _PIECE_SHARES[0] * count:
        yield _fifths(images, groups)
    strong = links.where(links.weight >= LIKELY)
    for share in _PIECE_SHARES:
        if np.bincount(groups).max() > max(1, share * count):
            yield _pieces(strong, count, share * count)


def hold_out(images: Sequence[CheckedImage], ways: Iterable[Indices], links: Links) -> Mask:
    """The best of several choices of whole groups. The images alone decide it, so it can be repeated."""
    classes = _classes_in(images)
    hash_rank = np.argsort(sorted(range(len(images)), key=lambda index: images[index].digest))
    best, least_cost = np.zeros(len(images), np.bool_), np.inf
    for way in ways:
        groups = np.unique(way, return_inverse=True)[1]
        sizes = np.bincount(groups)
        if len(sizes) < 2:
            continue
        members = coo_array((np.ones(len(groups), np.intp), (groups, np.arange(len(groups)))))
        contents = csr_array(members @ classes)
        order = np.argsort(np.unique(groups[np.argsort(hash_rank)], return_index=True)[1])
        random = np.random.default_rng(0)
        for attempt in range(min(_MOST_TRIES, 2 + _GROUPS_TRIED // len(sizes))):
            held = _choose(sizes, contents, order, _MOST_SHARE if attempt % 2 else 1.25 * SHARE)[groups]
            if (cost := _cost(held, classes, links)) < least_cost:
                best, least_cost = held, cost
            if least_cost < _GOOD_ENOUGH:
                return best
            order = random.permutation(order)
    return best


def _fifths(images: Sequence[CheckedImage], groups: Indices) -> Indices:
    """Cuts the large groups in the order of their names. Holding out the end of a sequence takes only one cut."""
    parts, pieces = round(1 / SHARE), groups * round(1 / SHARE)
    for group in np.flatnonzero(np.bincount(groups) > _PIECE_SHARES[0] * len(images)):
        paths = {index: str(images[index].path) for index in np.flatnonzero(groups == group).tolist()}
        order = sorted(paths, key=lambda index: (len(paths[index]), paths[index]))
        pieces[order] += np.arange(len(order)) * parts // len(order)
    return pieces


def _pieces(links: Links, count: int, largest: float) -> Indices:
    """Joins along the links in order, but not past a size. So a sequence comes apart where it changes most."""
    pieces = DisjointSet(range(count))
    for first, second in zip(links.first.tolist(), links.second.tolist(), strict=True):
        if pieces.subset_size(first) + pieces.subset_size(second) <= largest:
            pieces.merge(first, second)
    return np.array([pieces[index] for index in range(count)])


def _classes_in(images: Sequence[CheckedImage]) -> csr_array:
    """(images, classes that have boxes): 1 where the image has one."""
    labels = [image.annotation.labels[~image.annotation.crowd] for image in images]
    rows = np.repeat(np.arange(len(images)), [len(each) for each in labels])
    present, columns = np.unique(np.concatenate(labels), return_inverse=True)
    return csr_array((np.ones(len(rows), np.intp), (rows, columns)), (len(images), len(present))).sign()


def _choose(sizes: Indices, contents: csr_array, order: Indices, most_share: float) -> Mask:
    """Takes groups in `order`: one a class from the rarest, up to `most_share`, then enough for the share."""
    chosen, totals = np.zeros(len(sizes), np.bool_), contents.sum(0)
    held, size, count = np.zeros_like(totals), 0, sizes.sum()
    target = max(1, round(SHARE * count))

    def take(group: int, most: float) -> bool:
        nonlocal size
        if chosen[group] or size + sizes[group] > most:
            return False
        row = slice(*contents.indptr[group : group + 2])
        labels = contents.indices[row]
        with_it = held[labels] + contents.data[row]
        if (3 * with_it > 2 * totals[labels]).any():  # Training keeps a third of each class.
            return False
        chosen[group], held[labels], size = True, with_it, size + sizes[group]
        return True

    by_class = contents[order].tocsc()
    for label in np.argsort(totals, kind="stable"):
        for group in order[by_class.indices[slice(*by_class.indptr[label : label + 2])]]:
            if held[label] or take(group, most_share * count):
                break
    for group in order:
        if size >= target:
            break
        take(group, 2 * target - size - 1)
    chosen[sizes.argmin()] |= not size
    return chosen


def _cost(held: Mask, classes: csr_array, links: Links) -> float:
    """Weighs the share, the leak and the classes. A tenth of the classes missing from validation costs 0.1."""
    share, cut = held.mean(), links.weight[held[links.first] != held[links.second]]
    in_val, in_train = held @ classes > 0, ~held @ classes > 0
    lacking = ((~in_val).sum() + 5 * (~in_train).sum()) / max(1, len(in_val))
    return float(
        0.4 * abs(share - SHARE)
        + 2 * (share - SHARE) ** 2
        + 20 * max(0, _LEAST_SHARE - share, share - _MOST_SHARE)
        + 4 * cut.sum() / held.sum()
        # A sequence that is cut anywhere shares its scene with training.
        + 0.1 * (cut >= LIKELY).any()
        + 0.3 * (cut >= IN_VIDEO).any()
        + lacking
        + 100 * (not in_val.any() or not in_train.any())
    )
