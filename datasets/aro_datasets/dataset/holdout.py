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
"""The sizes, as shares of all images, to which larger groups are cut in turn."""
_MOST_TRIES, _GROUPS_TRIED = 48, 4000
"""For each grouping. One with many groups needs fewer tries, and each takes longer."""
_GOOD_ENOUGH = 0.03


def groupings(images: Sequence[CheckedImage], links: Links) -> Iterator[Indices]:
    """Yields ways to group the images, from all that may be related down to pieces of a sequence.

    Each gives a group's number for every image.
    """
    count = len(images)
    for least in (NUMBERED, POSSIBLE):
        yield links.where(links.weight >= least).components(count)
    strong = links.where(links.weight >= LIKELY)
    groups = strong.components(count)
    yield groups
    largest = np.bincount(groups).max()
    if largest > _PIECE_SHARES[0] * count:
        yield _cut_by_name(images, groups)
    for share in _PIECE_SHARES:
        if largest > max(1, share * count):
            yield _cut_at_weakest_links(strong, count, share * count)


def hold_out(images: Sequence[CheckedImage], groupings: Iterable[Indices], links: Links) -> Mask:
    """Marks the images to hold out: the first choice of whole groups that is good enough, or else the best."""
    classes = _classes_in(images)
    # Not the files' order, so that the same images give the same split.
    by_digest = np.array(sorted(range(len(images)), key=lambda index: images[index].digest))
    best, least_cost = np.zeros(len(images), np.bool_), np.inf
    for grouping in groupings:
        for held in _choices(grouping, classes, by_digest):
            if (cost := _cost(held, classes, links)) < least_cost:
                best, least_cost = held, cost
            if least_cost < _GOOD_ENOUGH:
                return best
    return best


def _cut_by_name(images: Sequence[CheckedImage], groups: Indices) -> Indices:
    """Cuts each large group into fifths in the order of names. Holding out the last then takes only one cut."""
    parts = round(1 / SHARE)
    pieces = groups * parts
    for group in np.flatnonzero(np.bincount(groups) > _PIECE_SHARES[0] * len(images)):
        paths = {index: str(images[index].path) for index in np.flatnonzero(groups == group).tolist()}
        order = sorted(paths, key=lambda index: (len(paths[index]), paths[index]))
        pieces[order] += np.arange(len(order)) * parts // len(order)
    return pieces


def _cut_at_weakest_links(links: Links, count: int, largest: float) -> Indices:
    """Joins images along the links, the strongest first, into pieces of at most `largest`."""
    pieces = DisjointSet(range(count))
    for first, second in zip(links.first.tolist(), links.second.tolist(), strict=True):
        if pieces.subset_size(first) + pieces.subset_size(second) <= largest:
            pieces.merge(first, second)
    return np.array([pieces[index] for index in range(count)])


def _classes_in(images: Sequence[CheckedImage]) -> csr_array:
    """Returns a table of images by the classes that have boxes, with 1 where the image shows the class."""
    labels = [image.annotation.trained_labels for image in images]
    rows = np.repeat(np.arange(len(images)), [len(each) for each in labels])
    present, columns = np.unique(np.concatenate(labels), return_inverse=True)
    return csr_array((np.ones(len(rows), np.intp), (rows, columns)), (len(images), len(present))).sign()


def _choices(grouping: Indices, classes: csr_array, image_order: Indices) -> Iterator[Mask]:
    """Yields sets of images to hold out, taking the groups first as in `image_order` and then shuffled."""
    group_of = np.unique(grouping, return_inverse=True)[1]
    sizes = np.bincount(group_of)
    if len(sizes) < 2:
        return
    members = coo_array((np.ones(len(group_of), np.intp), (group_of, np.arange(len(group_of)))))
    contents = csr_array(members @ classes)
    order = np.argsort(np.unique(group_of[image_order], return_index=True)[1])
    random = np.random.default_rng(0)
    for attempt in range(min(_MOST_TRIES, 2 + _GROUPS_TRIED // len(sizes))):
        # Every other attempt may hold out far more than the share, to get each class.
        yield _choose_groups(sizes, contents, order, _MOST_SHARE if attempt % 2 else 1.25 * SHARE)[group_of]
        order = random.permutation(order)


def _choose_groups(sizes: Indices, contents: csr_array, order: Indices, most_share: float) -> Mask:
    """Takes groups in `order`: one for each class, the rarest first, up to `most_share`; then enough for SHARE.

    `contents` counts each group's images of each class.
    """
    chosen = np.zeros(len(sizes), np.bool_)
    all_by_class = contents.sum(0)
    held_by_class, held_images = np.zeros_like(all_by_class), 0

    def take_if_it_fits(group: int, most_images: float) -> bool:
        nonlocal held_images
        if chosen[group] or held_images + sizes[group] > most_images:
            return False
        row = slice(*contents.indptr[group : group + 2])
        labels = contents.indices[row]
        with_group = held_by_class[labels] + contents.data[row]
        if (3 * with_group > 2 * all_by_class[labels]).any():  # Training keeps a third of each class.
            return False
        chosen[group], held_by_class[labels] = True, with_group
        held_images += sizes[group]
        return True

    count, by_class = sizes.sum(), contents[order].tocsc()
    for label in np.argsort(all_by_class, kind="stable"):
        for group in order[by_class.indices[slice(*by_class.indptr[label : label + 2])]]:
            if held_by_class[label] or take_if_it_fits(group, most_share * count):
                break
    target = max(1, round(SHARE * count))
    for group in order:
        if held_images >= target:
            break
        take_if_it_fits(group, 2 * target - held_images - 1)  # Only if that ends nearer to the target.
    if not held_images:
        chosen[sizes.argmin()] = True
    return chosen


def _cost(held: Mask, classes: csr_array, links: Links) -> float:
    """Rates a choice by its share, its leak and its classes. Lacking a tenth of the classes costs 0.1."""
    share = held.mean()
    wrong_share = (
        0.4 * abs(share - SHARE)
        + 2 * (share - SHARE) ** 2
        + 20 * max(0, _LEAST_SHARE - share, share - _MOST_SHARE)
    )
    cut = links.weight[held[links.first] != held[links.second]]
    leak = 4 * cut.sum() / held.sum()
    # A sequence that is cut anywhere shares its scene with training.
    cut_sequence, cut_video = 0.1 * (cut >= LIKELY).any(), 0.3 * (cut >= IN_VIDEO).any()
    in_held, in_train = held @ classes > 0, ~held @ classes > 0
    lacking_classes = ((~in_held).sum() + 5 * (~in_train).sum()) / max(1, len(in_held))
    no_boxes = 100 * (not in_held.any() or not in_train.any())
    return float(wrong_share + leak + cut_sequence + cut_video + lacking_classes + no_boxes)
