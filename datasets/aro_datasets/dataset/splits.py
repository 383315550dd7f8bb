"""A dataset's splits: the user's own or carved ones, and how much they leak."""

import re
from functools import cached_property
from pathlib import Path

import numpy as np

from aro_datasets.dataset.checked_images import CheckedImage
from aro_datasets.dataset.holdout import SHARE, groupings, hold_out
from aro_datasets.dataset.relations import Relations, numbered
from aro_datasets.dataset.thumbnails import Indices
from aro_datasets.errors import AroError
from aro_datasets.readers.checks import Findings
from aro_datasets.schema import SPLIT_NAMES, Splitting

Places = dict[str, Indices]
"""For each split, its images' places in the dataset's list."""

_ROLES = {"train": "training", "val": "validation", "test": "test"}
_HELD_OUT = "training images held out, since there is no validation split"


class Splitter:
    """Holds all of a dataset's images in one list, and divides it."""

    def __init__(self, own: dict[str, list[CheckedImage]], root: Path) -> None:
        names = [name for name in SPLIT_NAMES if name in own]
        self.images = [image for name in names for image in own[name]]
        bounds = np.cumsum([0, *(len(own[name]) for name in names)])
        self.own = {name: np.arange(*bounds[index : index + 2]) for index, name in enumerate(names)}
        self._root = root

    @property
    def lacks_validation(self) -> bool:
        return "val" not in self.own and len(self.own.get("train", ())) > 0

    def split(self, splitting: Splitting, findings: Findings) -> Places:
        """The user's splits, with a validation split if they have none. Or new ones."""
        places, wanted = dict(self.own), ["val"] if self.lacks_validation else []
        if splitting.resplit and self.images:
            places, wanted = self._pooled()
        groups = self._groups(splitting.group, findings) if splitting.group and self.images else None
        for name in wanted:
            among = places["train"]
            links = self._relations.links(among) if groups is None else self._relations.copies(among)
            images = [self.images[index] for index in among]
            held = hold_out(images, groupings(images, links) if groups is None else [groups[among]], links)
            if groups is not None and not held.any():
                raise AroError(f"--group gives too few groups to hold one out for {_ROLES[name]}.")
            places["train"], places[name] = among[~held], among[held]
            why = f"images held out for {_ROLES[name]} by --resplit" if splitting.resplit else _HELD_OUT
            for index in places[name]:
                findings.note(why, self.images[index].path)
        return {name: places[name] for name in SPLIT_NAMES if name in places}

    def _pooled(self) -> tuple[Places, list[str]]:
        """All images as training images, and the splits to carve from them."""
        # Lists of images may name one in several splits.
        pool = np.unique(numbered(image.path for image in self.images), return_index=True)[1]
        test = self.own.get("test", pool[:0])
        if any(len(self.images[index].annotation.labels) for index in test):
            return {"train": pool}, ["val", "test"] if len(pool) > 2 else ["val"]
        if 0 < len(test) < len(self.images):  # Its labels are withheld, so its objects would pass for background.
            return {"train": np.setdiff1d(pool, test), "test": test}, ["val"]
        return {"train": pool}, ["val"]

    def split_by_hash(self) -> Places:
        """As releases up to 0.3.0 held out images. Their runs and trainings keep that split."""
        train = self.own["train"]
        digests = sorted({self.images[index].digest for index in train})
        last = digests[max(1, round(len(digests) * SHARE)) - 1]
        held = np.array([self.images[index].digest <= last for index in train])
        return {"train": train[~held], "val": train[held]} | {
            name: places for name, places in self.own.items() if name != "train"
        }

    def leaks(self, places: Places, splitting: Splitting, findings: Findings) -> list[str]:
        """A sentence for each pair of splits with related images. `findings` gets the images."""
        sentences, users_own = [], False
        groups = self._groups(splitting.group, Findings()) if splitting.group and self.images else None
        for split, earlier in (("val", "train"), ("test", "train"), ("test", "val")):
            images, others, role = places.get(split), places.get(earlier), _ROLES[earlier]
            if images is None or others is None or not len(images) or not len(others):
                continue
            relatives = self._relations.relatives(images, others, groups)
            for index, relative in zip(images[relatives >= 0], relatives[relatives >= 0], strict=True):
                image, other = self.images[index], self.images[relative]
                what = (
                    f"that are {role} images too" if image.digest == other.digest else f"related to {role} images"
                )
                sign = "=" if image.digest == other.digest else "~"
                findings.note(
                    f"{split} images {what}, which flatters the scores", f"{image.path} {sign} {other.path}"
                )
            if count := int((relatives >= 0).sum()):
                kinds = (
                    "a copy, a near-duplicate or a neighbouring frame"
                    if groups is None
                    else "a copy or their group"
                )
                sentences.append(
                    f"{count} of {len(images)} {_ROLES[split]} images ({count / len(images):.0%}) have {kinds} "
                    f"among the {role} images, which flatters the scores."
                )
                users_own |= split in self.own and not splitting.resplit
        if users_own:
            sentences[-1] += " --resplit carves new splits, which keep related images together."
        return sentences

    @cached_property
    def _relations(self) -> Relations:
        return Relations(self.images)

    def _groups(self, pattern: str, findings: Findings) -> Indices:
        """Images with the same captures, or the same match, are a group."""
        search, prefix = re.compile(pattern).search, f"{self._root.as_posix()}/"
        paths = [image.path for image in self.images]
        texts = ((path.name, path.as_posix().removeprefix(prefix)) for path in paths)
        # An expression such as `^[^/]+` is meant for the path, though it matches every name too.
        matches = [
            (search(path) or search(name)) if "/" in pattern else (search(name) or search(path))
            for name, path in texts
        ]
        if not any(matches):
            raise AroError(
                f"--group matches no image's name or path, such as {paths[0].as_posix().removeprefix(prefix)}."
            )
        for path, match in zip(paths, matches, strict=True):
            if not match:
                findings.note("images that --group does not match, each a group of its own", path)
        return numbered(
            (match.groups() or match[0]) if match else path for path, match in zip(paths, matches, strict=True)
        )
