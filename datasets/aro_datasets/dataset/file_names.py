"""What images' names say: which are copies of one source, and which follow each other."""

import functools
import itertools
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from aro_datasets.readers.split_names import split_named
from aro_datasets.text import folded

_ROBOFLOW_COPY = re.compile(
    r"(.+?)(?:[_-](?:jpe?g|jfif|png|bmp|webp|tiff?|hei[cf]|avif))*(?:\.rf\.[0-9a-z]{6}|[._-]rf[._-][0-9a-f]{16})"
)
_HASH = re.compile(r"(?<![0-9a-z])(?:[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{8,})(?![0-9a-z])")
_DIGIT_THEN_LETTER = re.compile(r"[0-9][a-f]")
_CAMERA = re.compile(r"(?<![a-z])(?:cam|camera|ch|channel|view)[ _-]?[0-9]+$")
_NUMBER = re.compile(r"[0-9]{1,30}")
_VIDEO_WORD = re.compile(r"frame|video|(?<![a-z])(?:vid|clip|seq|sequence|dive|mp4|mov|avi|mkv|mts)(?![a-z])")


class Name(NamedTuple):
    """An image's path, reduced to what its copies have in common."""

    folder: str
    source: str
    """The stem in lower case, less what Roboflow adds."""
    is_copy: bool
    """Whether Roboflow made the image from `source`."""


class Step(NamedTuple):
    """Two images that follow each other in the order of their numbers."""

    earlier: int
    later: int
    in_series: bool
    """False where another number than the frame's changes, as from `dive1_099` to `dive2_001`."""


class Numbering(NamedTuple):
    """The images whose names differ only in their numbers, such as all `dive#_#`."""

    named_as_video: bool
    steps: list[Step]


class _Numbered(NamedTuple):
    folder: str
    numbers: tuple[int, ...]
    image: int


def names_of(paths: Sequence[Path]) -> list[Name]:
    """Parses each path.

    Folders that differ only in their split count as one, so that a sequence is followed across splits. Where
    that would give two images one name, each split has numbers of its own, and the folders stay apart.
    """
    names = list(map(_parse, paths))
    without_split = functools.cache(_without_split)
    merged = [name._replace(folder=without_split(name.folder)) for name in names]
    counts = Counter(name for name in merged if not name.is_copy)
    clashing = {name.folder for name, count in counts.items() if count > 1}
    return [own if common.folder in clashing else common for own, common in zip(names, merged, strict=True)]


def numberings(names: Sequence[Name]) -> Iterator[Numbering]:
    """Sorts the images by the pattern of their names, and yields each pattern that has any steps."""
    patterns: dict[str, list[_Numbered]] = defaultdict(list)
    for image, name in enumerate(_without_hashes(names)):
        if numbers := tuple(map(int, _NUMBER.findall(name.source))):
            if _CAMERA.search(name.source):  # Sorted by camera first, each camera's frames are a series.
                numbers = numbers[-1:] + numbers[:-1]
            patterns[_NUMBER.sub("#", name.source)].append(_Numbered(name.folder, numbers, image))
    for pattern, images in patterns.items():
        if steps := _steps(images):
            yield Numbering(bool(_VIDEO_WORD.search(pattern)), steps)


def _parse(path: Path) -> Name:
    folder, stem = str(path)[: -len(path.name)], folded(path.stem)  # As text, since `parent` is slow.
    copy = _ROBOFLOW_COPY.match(stem)
    return Name(folder, copy[1] if copy else stem, bool(copy))


def _without_split(folder: str) -> str:
    return "/".join(part for part in Path(folder).parts if not split_named(part))


def _steps(images: list[_Numbered]) -> list[Step]:
    """Pairs each image with the next in its folder. The number that changes most often counts the frames."""
    pairs = [
        (earlier, later)
        for earlier, later in itertools.pairwise(sorted(images))
        if earlier.folder == later.folder
        and earlier.numbers != later.numbers
        and len(earlier.numbers) == len(later.numbers)
    ]
    if not pairs:
        return []
    changed = [_first_difference(earlier.numbers, later.numbers) for earlier, later in pairs]
    frame_counter = statistics.mode(changed)
    return [
        Step(earlier.image, later.image, in_series=place >= frame_counter)
        for (earlier, later), place in zip(pairs, changed, strict=True)
    ]


def _first_difference(one: tuple[int, ...], other: tuple[int, ...]) -> int:
    return next(place for place in range(len(one)) if one[place] != other[place])


def _without_hashes(names: Sequence[Name]) -> Sequence[Name]:
    """Removes the hash that tools such as Label Studio add to each name.

    A hash stays if several names share it, or if names differ only in it.
    """
    hashes = {name: match for name in names if (match := _HASH.search(name.source))}
    # Digits alone may be a date or a count, unless other names have a clear hash at the same place.
    hash_places = {match.span() for match in hashes.values() if _DIGIT_THEN_LETTER.search(match[0])}
    uses = Counter(match[0] for match in hashes.values())
    shortened = {
        name: name._replace(source=name.source.replace(match[0], ""))
        for name, match in hashes.items()
        if match.span() in hash_places and uses[match[0]] == 1
    }
    counts = Counter(shortened.values())
    return [shortened[name] if name in shortened and counts[shortened[name]] == 1 else name for name in names]
