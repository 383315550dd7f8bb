"""Divides a dataset into splits where it needs that, and reports related images in different splits."""

import re
from collections.abc import Hashable
from functools import cached_property
from pathlib import Path

import numpy as np

from aro_datasets.dataset.checked_images import CheckedImage
from aro_datasets.dataset.holdout import SHARE, Mask, groupings, hold_out
from aro_datasets.dataset.relations import Relations, numbered
from aro_datasets.dataset.thumbnails import Indices
from aro_datasets.errors import AroError
from aro_datasets.readers.checks import Findings
from aro_datasets.schema import SPLIT_NAMES, Splitting

Places = dict[str, Indices]
"""For each split, the indices of its images in `Splitter.images`."""

_ROLES = {"train": "training", "val": "validation", "test": "test"}
_HELD_OUT = "training images held out, since there is no validation split"


class Splitter:
    """Holds all of a dataset's images in one list, and divides it."""

    def __init__(self, own: dict[str, list[CheckedImage]], root: Path) -> None:
        names = [name for name in SPLIT_NAMES if name in own]
        self.images = [image for name in names for image in own[name]]
        bounds = np.cumsum([0, *(len(own[name]) for name in names)])
        self.own = {name: np.arange(*bounds[index : index + 2]) for index, name in enumerate(names)}
        """The splits as the user has them."""
        self._root = root

    @property
    def lacks_validation(self) -> bool:
        return "val" not in self.own and len(self.own.get("train", ())) > 0

    def split(self, splitting: Splitting, findings: Findings) -> Places:
        """Returns the user's splits, with a validation split if they have none, or with `resplit` new ones."""
        if splitting.resplit and self.images:
            places, wanted = self._pooled()
        else:
            places, wanted = dict(self.own), ["val"] if self.lacks_validation else []
        groups = self._groups(splitting.group, findings)
        for name in wanted:
            among = places["train"]
            held = self._hold_out(among, groups)
            if groups is not None and not held.any():
                raise AroError(f"--group gives too few groups to hold one out for {_ROLES[name]}.")
            places["train"], places[name] = among[~held], among[held]
            why = f"images held out for {_ROLES[name]} by --resplit" if splitting.resplit else _HELD_OUT
            for index in places[name]:
                findings.note(why, self.images[index].path)
        return {name: places[name] for name in SPLIT_NAMES if name in places}

    def split_by_hash(self) -> Places:
        """Holds out images as releases up to 0.3.0 did. Their runs and trainings keep that split."""
        train = self.own["train"]
        digests = sorted({self.images[index].digest for index in train})
        last = digests[max(1, round(len(digests) * SHARE)) - 1]
        held = np.array([self.images[index].digest <= last for index in train])
        return {"train": train[~held], "val": train[held]} | {
            name: places for name, places in self.own.items() if name != "train"
        }

    def leaks(self, places: Places, splitting: Splitting, findings: Findings) -> list[str]:
        """Returns a sentence for each pair of splits with related images, and notes the images in `findings`."""
        groups = self._groups(splitting.group, Findings())  # `split` has made its notes already.
        kinds = "a copy, a near-duplicate or a neighbouring frame" if groups is None else "a copy or their group"
        sentences, resplit_would_help = [], False
        for split, earlier in (("val", "train"), ("test", "train"), ("test", "val")):
            if not (len(places.get(split, ())) and len(places.get(earlier, ()))):
                continue
            images = places[split]
            relatives = self._relations.relatives(images, places[earlier], groups)
            leaking = relatives >= 0
            for index, relative in zip(images[leaking], relatives[leaking], strict=True):
                _note_leak(self.images[index], split, self.images[relative], earlier, findings)
            if count := int(leaking.sum()):
                sentences.append(
                    f"{count} of {len(images)} {_ROLES[split]} images ({count / len(images):.0%}) have {kinds} "
                    f"among the {_ROLES[earlier]} images, which flatters the scores."
                )
                resplit_would_help |= split in self.own and not splitting.resplit
        if resplit_would_help:
            sentences[-1] += " --resplit carves new splits, which keep related images together."
        return sentences

    @cached_property
    def _relations(self) -> Relations:
        return Relations(self.images)

    def _pooled(self) -> tuple[Places, list[str]]:
        """Makes all images training images, and names the splits to hold out from them."""
        # Lists of images may name one in several splits.
        pool = np.unique(numbered(image.path for image in self.images), return_index=True)[1]
        test = self.own.get("test", pool[:0])
        if any(len(self.images[index].annotation.labels) for index in test):
            return {"train": pool}, ["val", "test"] if len(pool) > 2 else ["val"]
        if 0 < len(test) < len(self.images):  # Its labels are withheld, so its objects would pass for background.
            return {"train": np.setdiff1d(pool, test), "test": test}, ["val"]
        return {"train": pool}, ["val"]

    def _hold_out(self, among: Indices, groups: Indices | None) -> Mask:
        """Marks which of `among` to hold out. The user's `groups` replace those that we would find."""
        images = [self.images[index] for index in among]
        if groups is not None:
            return hold_out(images, [groups[among]], self._relations.copies(among))
        links = self._relations.links(among)
        return hold_out(images, groupings(images, links), links)

    def _groups(self, pattern: str | None, findings: Findings) -> Indices | None:
        """Numbers the groups of `--group`, if it is given: images with the same captures, or the same match."""
        if not (pattern and self.images):
            return None
        search, prefix = re.compile(pattern).search, f"{self._root.as_posix()}/"

        def inner(path: Path) -> str:
            return path.as_posix().removeprefix(prefix)

        def match_of(path: Path) -> re.Match[str] | None:
            if "/" in pattern:  # `^[^/]+` is meant for the path, though it matches every name too.
                return search(inner(path)) or search(path.name)
            return search(path.name) or search(inner(path))

        paths = [image.path for image in self.images]
        matches = list(map(match_of, paths))
        if not any(matches):
            raise AroError(f"--group matches no image's name or path, such as {inner(paths[0])}.")
        keys: list[Hashable] = []
        for path, match in zip(paths, matches, strict=True):
            keys.append((match.groups() or match[0]) if match else path)
            if not match:
                findings.note("images that --group does not match, each a group of its own", path)
        return numbered(keys)


def _note_leak(image: CheckedImage, split: str, relative: CheckedImage, earlier: str, findings: Findings) -> None:
    if image.digest == relative.digest:
        what, sign = f"that are {_ROLES[earlier]} images too", "="
    else:
        what, sign = f"related to {_ROLES[earlier]} images", "~"
    findings.note(f"{split} images {what}, which flatters the scores", f"{image.path} {sign} {relative.path}")
