"""The images of each split of a YOLO dataset."""

import re
from pathlib import Path
from typing import Any

from aro_datasets.errors import AroError
from aro_datasets.readers.checks import Findings
from aro_datasets.readers.files import (
    ANY_IMAGE,
    ImageIndex,
    accept_outputs_at,
    as_path,
    child,
    existing,
    files_under,
    split_folder,
)
from aro_datasets.readers.foreign import images_under, refuse_other_labels
from aro_datasets.readers.split_names import IMAGE_FOLDERS, split_of_path
from aro_datasets.schema import SPLIT_NAMES
from aro_datasets.text import MAX_LIST_BYTES, folded, read_lines

_STALE = "stale paths found inside the dataset instead"


class SplitImages:
    """Finds each split's images, where the description says or in the usual places."""

    def __init__(self, root: Path, file: Path | None, findings: Findings) -> None:
        self._root, self._file, self._findings, self._index = root, file, findings, ImageIndex(root)
        self._darknet = file is not None and file.suffix.lower() == ".data"
        self.named: set[Path] = set()
        """The images that a list names one by one."""

    def by_split(self, description: dict[str, Any]) -> dict[str, list[Path]]:
        splits: dict[str, list[Path]] = {}
        lacking: dict[str, list[str]] = {}
        for split, aliases in SPLIT_NAMES.items():
            stated = next((description[alias] for alias in aliases if alias in description), None)
            places, missing = self._places(split, stated, description.get("path", ""))
            if images := [image for place in places for image in self._at(place, split)]:
                splits[split] = list(dict.fromkeys(images))
            if missing or (stated and not images and split != "test"):
                lacking[split] = missing
        if self._darknet and splits.get("test") == splits.get("val"):
            splits.pop("test", None)  # Darknet's guides call the validation list test.txt.
        self._account_for(lacking, splits)
        if not (splits or "train" in description):
            for image in images_under(child(self._root, *IMAGE_FOLDERS) or self._root, self._findings):
                named = None if self._file else split_of_path(image.relative_to(self._root))
                splits.setdefault(named or "train", []).append(image)
        return splits

    def _account_for(self, lacking: dict[str, list[str]], splits: dict[str, list[Path]]) -> None:
        """Recovers, notes or refuses each split that lacks images. `lacking` has the paths not found."""
        if not lacking:
            return
        unsaved = [
            split
            for split, missing in lacking.items()
            if split not in splits and missing and all(entry.lower().endswith(".txt") for entry in missing)
            if self._darknet or not splits
        ]
        if "train" in unsaved and (images := self._labelled_folders(self._unlisted(splits))):
            splits["train"] = images
        held_out_only = bool(splits) and "train" not in splits and not self._unlisted(splits)
        for split, missing in lacking.items():
            place = f"{self._file}: `{split}: {', '.join(missing[:3])}`" if missing else f"{self._file}: `{split}`"
            if split in unsaved and "train" in splits:
                self._findings.note("list files named but not found, so the images' folders are read", place)
            elif split == "test" or (held_out_only and split not in splits):  # Exports name splits that they lack.
                self._findings.note(f"{split} folders named but not found", place)
            else:
                fault = "was not found. Correct the path." if missing else "holds no images."
                self._findings.errors.append(f"{place} {fault}")

    def _unlisted(self, splits: dict[str, list[Path]]) -> list[Path]:
        listed = {image.resolve() for images in splits.values() for image in images}
        return [
            image
            for image in images_under(self._root, self._findings)
            if not listed or image.resolve() not in listed
        ]

    def _labelled_folders(self, images: list[Path]) -> list[Path]:
        """Keeps the images of folders with labels. A darknet project also holds charts and samples."""
        stems = {folded(file.stem) for file in files_under(self._root, {".txt"})}
        folders = {image.parent for image in images if folded(image.stem) in stems}
        return [image for image in images if image.parent in folders]

    def _usual_places(self, split: str) -> list[Path]:
        root = self._root
        place = (
            child(root, *SPLIT_NAMES[split])
            or split_folder(child(root, *IMAGE_FOLDERS) or root, split)
            or child(root, *(f"{alias}.txt" for alias in SPLIT_NAMES[split]))
            or split_folder(root, split)
        )
        return [place] if place else []

    def _places(self, split: str, stated: Any, base: Any) -> tuple[list[Path], list[str]]:
        """Returns a split's folders and files that were found, and the entries that were not."""
        if stated is None:
            return self._usual_places(split), []
        entries = stated if isinstance(stated, list) else [stated]
        if not all(isinstance(entry, str) for entry in [base, *entries]):
            raise AroError(f"{self._file}: `path` and `{split}` must be paths.")
        folder = self._base(as_path(base), entries[0] if entries else "")
        found = [self._find(entry, folder, split) for entry in entries]
        for place in filter(None, found):
            if place.suffix.lower() not in ANY_IMAGE:
                accept_outputs_at(place)
        if found == [None] and (usual := self._usual_places(split)):  # As with `val/images` for `valid/images`.
            self._findings.note(_STALE, stated)
            return usual, []
        return list(filter(None, found)), [entry for entry, place in zip(entries, found, strict=True) if not place]

    def _base(self, stated: Path, entry: str) -> Path:
        """Finds the folder of `path`. If that is stale, its longest tail that holds `entry`, here or above."""
        base, inner = self._root / stated, as_path(entry)
        if (base / inner).exists() or (self._root / inner).exists():
            return base
        parts = _names(stated)
        for top in (self._root, self._root.parent):
            for start in range(len(parts)):
                if (moved := existing(top, parts[start:])) and existing(moved, inner.parts):
                    self._findings.note(_STALE, f"path: {stated}")
                    return moved
        return base

    def _find(self, entry: str, base: Path, split: str) -> Path | None:
        found = self._resolve(entry, base)
        return found or (self._index.find(as_path(entry), split) if _is_image(entry) else None)

    def _resolve(self, entry: str, base: Path) -> Path | None:
        """Finds where `entry` points, or if it is stale, its longest tail that is inside the dataset."""
        stated, parts = base / as_path(entry), _names(as_path(entry))
        if stated.exists():
            if entry.startswith("..") and parts:
                inside = self._root.joinpath(*parts)
                if inside.exists() and not inside.samefile(stated):
                    raise AroError(f"`{entry}` could mean {stated.resolve()} or {inside}. Write the path in full.")
            return stated
        # A bare `images` would put every split's images into this one.
        tails = [
            parts[start:]
            for start in range(len(parts))
            if not start or parts[start].lower() != "images" or parts[start + 1 :]
        ]
        moved = next(filter(None, (existing(self._root, tail) for tail in tails)), None)
        if moved:
            self._findings.note(_STALE, entry)
        return moved

    def _at(self, place: Path, split: str) -> list[Path]:
        """Lists the images of a folder or a list file, or the one image that `place` is."""
        if place.is_dir():
            return images_under(child(place, "images") or place, self._findings)
        if _is_image(place.name):
            return [place]
        refuse_other_labels([place])
        images = []
        for number, line in read_lines(place, MAX_LIST_BYTES):
            try:
                if entry := _without_comment(line, place.parent).strip('"'):
                    if not (image := self._find(entry, place.parent, split)):
                        raise AroError(f"{entry} was not found.")
                    images.append(image)
            except (AroError, OSError) as error:
                self._findings.errors.append(f"{place}:{number}: {error}")
        self.named.update(images)
        return images


def _without_comment(line: str, folder: Path) -> str:
    """Removes a list line's comment, and keeps a `#` that is part of a name."""
    if line.startswith(("#", "// ")) and not child(folder, folded(as_path(line).parts[0])):
        return ""
    for mark in re.finditer(r"\s+#", line):
        if _is_image(line[: mark.start()].strip('"')):
            return line[: mark.start()]
    return line


def _is_image(name: str) -> bool:
    return name[name.rfind(".") :].lower() in ANY_IMAGE


def _names(path: Path) -> list[str]:
    return [part for part in path.parts if part not in ("..", "/")]
