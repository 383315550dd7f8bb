"""What images' names say: which are copies of one source, and which follow each other."""

import functools
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from aro_datasets.readers.files import folded, split_named

_ROBOFLOW_COPY = re.compile(
    r"(.+?)(?:[_-](?:jpe?g|jfif|png|bmp|webp|tiff?|hei[cf]|avif))*(?:\.rf\.[0-9a-z]{6}|[._-]rf[._-][0-9a-f]{16})"
)
_HASH = re.compile(r"(?<![0-9a-z])(?:[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{8,})(?![0-9a-z])")
_NO_NUMBER = re.compile(r"[0-9][a-f]")
_CAMERA = re.compile(r"(?<![a-z])(?:cam|camera|ch|channel|view)[ _-]?[0-9]+$")
_NUMBER = re.compile(r"[0-9]{1,30}")
_VIDEO_WORD = re.compile(r"frame|video|(?<![a-z])(?:vid|clip|seq|sequence|dive|mp4|mov|avi|mkv|mts)(?![a-z])")


class Name(NamedTuple):
    folder: str
    source: str
    """The stem in lower case, less what Roboflow adds."""
    is_copy: bool


class Step(NamedTuple):
    """From one image to the next in the order of their numbers."""

    earlier: int
    later: int
    in_series: bool
    """False where another number than the frame's changes, as from `dive1_099` to `dive2_001`."""


def names_of(paths: Sequence[Path]) -> list[Name]:
    """The folders of splits count as one, unless their images are numbered apart and so share names."""
    names = []
    for path in paths:
        folder, stem = str(path)[: -len(path.name)], folded(path.stem)
        copy = _ROBOFLOW_COPY.match(stem)
        names.append(Name(folder, copy[1] if copy else stem, bool(copy)))
    without_splits = functools.cache(
        lambda folder: "/".join(part for part in Path(folder).parts if not split_named(part))
    )
    joined = [Name(without_splits(folder), source, is_copy) for folder, source, is_copy in names]
    counts = Counter(each for each in joined if not each.is_copy)
    apart = {name.folder for name, count in counts.items() if count > 1}
    return [own if common.folder in apart else common for own, common in zip(names, joined, strict=True)]


def steps_by_pattern(names: Sequence[Name]) -> Iterator[tuple[bool, list[Step]]]:
    """For each form of name, such as `dive#_#`: whether it speaks of a video, and the steps within its folders."""
    patterns: dict[str, list[tuple[str, tuple[int, ...], int]]] = defaultdict(list)
    for index, name in enumerate(_without_hashes(names)):
        if numbers := tuple(map(int, _NUMBER.findall(name.source))):
            if _CAMERA.search(name.source):  # Each camera's frames are a series.
                numbers = numbers[-1:] + numbers[:-1]
            patterns[_NUMBER.sub("#", name.source)].append((name.folder, numbers, index))
    for pattern, images in patterns.items():
        changes = [
            (
                earlier,
                later,
                next(place for place, (a, b) in enumerate(zip(before, after, strict=False)) if a != b),
            )
            for (folder, before, earlier), (other, after, later) in itertools.pairwise(sorted(images))
            if folder == other and before != after and len(before) == len(after)
        ]
        if changes:
            frame_place = Counter(place for _, _, place in changes).most_common(1)[0][0]
            steps = [Step(earlier, later, place >= frame_place) for earlier, later, place in changes]
            yield bool(_VIDEO_WORD.search(pattern)), steps


def _without_hashes(names: Sequence[Name]) -> Sequence[Name]:
    """Tools such as Label Studio add a hash to each name. It stays if others share it, or differ only in it."""
    found = {name: match for name in names if (match := _HASH.search(name.source))}
    spans = {match.span() for match in found.values() if _NO_NUMBER.search(match[0])}
    uses = Counter(match[0] for match in found.values())
    bare = {
        name: name._replace(source=name.source.replace(match[0], ""))
        for name, match in found.items()
        if match.span() in spans and uses[match[0]] == 1
    }
    counts = Counter(bare.values())
    return [bare[name] if name in bare and counts[bare[name]] == 1 else name for name in names]
