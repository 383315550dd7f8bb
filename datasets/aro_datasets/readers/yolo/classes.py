"""A YOLO dataset's lists of classes, and which of them holds."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from aro_datasets.errors import AroError
from aro_datasets.readers.checks import Findings
from aro_datasets.readers.files import files_in, subfolders
from aro_datasets.readers.split_names import IMAGE_FOLDERS, split_named
from aro_datasets.readers.yolo.labels import MAX_CLASSES
from aro_datasets.text import folded, read_lines, read_yaml

LABEL_FOLDERS = ("labels", "label", "annotations", "ann", "txt")
YAML_SUFFIXES = (".yaml", ".yml")

_NAME_FILES = ("classes.txt", "obj.names", "_darknet.labels", "names.txt")
_LIKELY_NAME_FILES = (
    *("labels.txt", "label_list.txt", "labelmap.txt", "class_names.txt", "classnames.txt", "class_list.txt"),
    *("classes.labels", "predefined_classes.txt"),
)
_YAML_NOTHING = ("", "null", "~", "None")


def is_names_file(path: Path) -> bool:
    return (name := path.name.lower()) in _NAME_FILES or name.endswith(".names")


def names_files(source: Path) -> Iterator[list[Path]]:
    """Yields the names files of each level, the top first. Labelling tools leave a copy in each folder."""
    return filter(None, map(_names_files_in, _levels(source)))


def read_names(file: Path) -> list[str]:
    return [line for _, line in read_lines(file) if not re.match(r"#+\s", line)]  # A class may be `#` or `#1`.


def read_keys(file: Path) -> dict[str, Any]:
    document = read_yaml(file, as_strings=True)  # A class may be called `007` or `true`.
    return {str(key).lower(): value for key, value in document.items() if value not in _YAML_NOTHING}


def choose_classes(
    description: dict[str, Any], file: Path, root: Path, label_folders: Iterable[Path], findings: Findings
) -> list[str] | None:
    """Chooses the description's list, or else the topmost names file's, and compares all others with it."""
    levels = [*names_files(root), _names_files_in(sorted(label_folders))]
    lists = _readable([path for level in levels for path in level], "names" in description, findings)
    others = _other_lists(root, file)
    if not (any(lists.values()) or "names" in description):
        levels, lists = [list(others)], others
    count = _stated_count(description, file)
    if "names" in description:
        chosen, classes = file, _stated_names(description, file)
    elif any(lists.values()):
        top = next(level for level in levels if any(map(lists.get, level)))
        chosen = max(top, key=lambda path: len(lists.get(path, [])))  # A tool's list grows as labelling goes on.
        classes = lists[chosen]
        for path, names in lists.items():
            if _reordered(classes, names) or (path in top and not _starts_with(classes, names)):
                raise AroError(
                    f"These list different classes: {chosen} ({_shown(classes)}), {path} ({_shown(names)}). "
                    "Keep the right one, or give `names` in a data.yaml."
                )
    else:
        return [str(label) for label in range(count)] if count else None
    if count not in (None, len(classes)):
        named = "`names`" if chosen == file else chosen
        raise AroError(f"{file}: `nc` does not match the {len(classes)} classes in {named}. Correct or remove it.")
    for path, names in (lists | others).items():
        if names != classes:
            how = "in another order" if _reordered(classes, names) else "differently"
            findings.note(
                f"files that list the classes {how}, overruled by {chosen.name}", f"{path}: {_shown(names)}"
            )
    return classes


def _readable(files: list[Path], settled: bool, findings: Findings) -> dict[Path, list[str]]:
    """Reads the lists. One that cannot be read is noted, unless it is the first and nothing is `settled`."""
    lists = {}
    for file in dict.fromkeys(files):
        try:
            lists[file] = read_names(file)
        except AroError as error:
            if file == files[0] and not settled:
                raise
            findings.note("lists of classes that cannot be read, passed over", error)
    return lists


def _other_lists(root: Path, description: Path) -> dict[Path, list[str]]:
    """Finds lists of classes in other YAML files, and in text files whose names suggest one."""
    lists = {}
    for folder in (folder for level in _levels(root) for folder in level):
        for path in files_in(folder, {".txt", ".labels"}):
            if path.name.lower() in _LIKELY_NAME_FILES:
                with suppress(AroError):
                    lists[path] = _only_names(read_names(path))
        for path in files_in(folder, YAML_SUFFIXES):
            with suppress(AroError):  # It describes something else.
                lists[path] = [] if path == description else _stated_names(read_keys(path), path)
    return {path: names for path, names in lists.items() if names}


def _only_names(lines: list[str]) -> list[str]:
    """Returns the lines, or nothing if they are paths, boxes or a table."""
    return [] if any(re.search(r"[.:,/\\{]|^\d+\s", line) for line in lines) else lines


def _levels(source: Path) -> Iterator[list[Path]]:
    level = [source]
    for _ in range(3):
        yield level
        level = [folder for parent in level for folder in subfolders(parent) if _is_part_of_layout(folder.name)]


def _stated_names(description: dict[str, Any], file: Path) -> list[str]:
    names = description.get("names")
    if isinstance(names, dict):
        if set(names) != {str(index) for index in range(len(names))}:
            raise AroError(f"{file}: `names` must be numbered from 0 without gaps.")
        names = [names[str(index)] for index in range(len(names))]
    if not names or not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise AroError(f"{file}: `names` must list the classes, as in `names: [fish, crab]`.")
    return names


def _stated_count(description: dict[str, Any], file: Path) -> int | None:
    if "nc" not in description:
        return None
    if not re.fullmatch(r"\d{1,6}", count := str(description["nc"])) or not 0 < int(count) <= MAX_CLASSES:
        raise AroError(f"{file}: `nc` must be the number of classes, from 1 to {MAX_CLASSES}.")
    return int(count)


def _reordered(classes: list[str], other: list[str]) -> bool:
    """Whether a class that both have has two numbers."""
    ours, theirs = list(map(folded, classes)), list(map(folded, other))
    known = set(ours)
    return any(name in known and ours[label : label + 1] != [name] for label, name in enumerate(theirs))


def _starts_with(classes: list[str], other: list[str]) -> bool:
    return list(map(folded, classes[: len(other)])) == list(map(folded, other))


def _shown(names: list[str]) -> str:
    return ", ".join(names[:8]) + ", ..." * (len(names) > 8)


def _names_files_in(folders: list[Path]) -> list[Path]:
    suffixes = {".txt", ".names", ".labels"}
    return [path for folder in folders for path in files_in(folder, suffixes) if is_names_file(path)]


def _is_part_of_layout(name: str) -> bool:
    return bool(split_named(name)) or name.lower() in (*IMAGE_FOLDERS, *LABEL_FOLDERS)
