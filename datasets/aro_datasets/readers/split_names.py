"""Which split the name of a file or a folder stands for."""

import re
from functools import lru_cache
from pathlib import Path

from aro_datasets.schema import SPLIT_NAMES

IMAGE_FOLDERS = ("images", "jpegimages", "image", "imgs", "img")

_SPLIT_OF = {alias: split for split, aliases in SPLIT_NAMES.items() for alias in aliases}
_NEUTRAL_WORDS = {"set", "data", "split", "obj", *IMAGE_FOLDERS}


def split_in(name: str) -> str | None:
    """Returns the one split that a name such as `instances_val2017` mentions."""
    splits = {_SPLIT_OF[word] for word in _words(name) if word in _SPLIT_OF}
    return splits.pop() if len(splits) == 1 else None


def split_named(name: str) -> str | None:
    """Returns the split of a name that says nothing else: `Train`, `val2017` or `test_set`, not `val_old`."""
    return split_in(name) if set(_words(name)) <= {*_SPLIT_OF, *_NEUTRAL_WORDS} else None


def split_of_path(file: Path) -> str | None:
    return split_of_folders(file.parts[:-1])


@lru_cache(1024)
def split_of_folders(folders: tuple[str, ...]) -> str | None:
    """Returns the split of the innermost folder that is named as one."""
    return next(filter(None, map(split_named, reversed(folders))), None)


def _words(name: str) -> list[str]:
    return re.findall("[a-z]+", name.lower())
