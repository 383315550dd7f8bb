"""Reading and writing videos."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import cast

import cv2

from aro_datasets.decoding.video_containers import ends_inside_a_box, is_broken
from aro_datasets.enhancement import Image
from aro_datasets.errors import AroError
from aro_datasets.text import as_unicode

_USUAL_FRAME_RATE = 25.0
_LONGEST_DAMAGE = 2000
"""In frames. OpenCV answers the same for a damaged frame and for the end."""
_MP4_SUFFIXES = (".mp4", ".m4v", ".mov", ".3gp")
_ESTIMATE_SECONDS = 1.5
"""Most other containers state only a duration, which may be that of their sound."""
_LISTED_FRAMES = 5


class Video:
    """Reads a video's frames, and records what is damaged or missing."""

    def __init__(self, path: Path) -> None:
        self._path, self._capture = path, cv2.VideoCapture(_path_text(path))
        self._capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
        self.frame_rate = self._capture.get(cv2.CAP_PROP_FPS) or _USUAL_FRAME_RATE
        self.faults: list[str] = []
        """What was left out. It is complete when `frames` has ended."""

    def frames(self) -> Iterator[tuple[int, Image]]:
        """Yields each frame that can be read, with its number. Damaged frames keep theirs."""
        damaged: list[int] = []
        last, seconds = -1, 0.0
        for number, frame in self._readable():
            damaged += range(last + 1, number)
            last, seconds = number, max(seconds, self._capture.get(cv2.CAP_PROP_POS_MSEC) / 1000)
            yield number, cast(Image, cv2.cvtColor(frame, cv2.COLOR_BGR2RGB))
        if last < 0:
            self.faults.append(f"{self._path}: not a readable video. Replace or remove it.")
            return
        if damaged:
            first = ", ".join(map(str, damaged[:_LISTED_FRAMES])) + ", ..." * (len(damaged) > _LISTED_FRAMES)
            self.faults.append(f"{self._path}: damaged frames, {len(damaged)} in all: {first}. The rest are done.")
        stated = int(self._capture.get(cv2.CAP_PROP_FRAME_COUNT))
        if last + 1 < stated and self._lacks_frames(stated, seconds):
            self.faults.append(
                f"{self._path}: it is cut or damaged. Only {last + 1} of its {stated} frames could be reached."
            )
        elif not damaged and self._path.is_file() and is_broken(self._path):
            self.faults.append(f"{self._path}: it is cut or damaged. {last + 1} frames could be read.")

    def _lacks_frames(self, stated: int, last_seconds: float) -> bool:
        """Whether frames are really missing. A sound video of varying rate, or edited, also states too many."""
        suffix = self._path.suffix.lower()
        if suffix in _MP4_SUFFIXES:
            return ends_inside_a_box(self._path)
        # AVI counts its frames, with the places of those that a camera dropped.
        slack = 0.5 / self.frame_rate if suffix == ".avi" else _ESTIMATE_SECONDS
        return (stated - 1) / self.frame_rate - last_seconds > slack

    def _readable(self) -> Iterator[tuple[int, cv2.typing.MatLike]]:
        last = -1
        for number in itertools.count():
            if (frame := self._capture.read()[1]) is not None:
                last = number
                yield number, frame
            elif number - last > _LONGEST_DAMAGE:
                return


class VideoWriter:
    """Writes MPEG-4, at the first frame's size."""

    def __init__(self, path: Path, frame_rate: float) -> None:
        self._path, self._frame_rate, self._writer = path, frame_rate, cv2.VideoWriter()

    def write(self, frame: Image) -> None:
        codec, size = cv2.VideoWriter.fourcc(*"mp4v"), frame.shape[1::-1]
        if not (
            self._writer.isOpened() or self._writer.open(_path_text(self._path), codec, self._frame_rate, size)
        ):
            raise AroError(f"Could not write the video {self._path}.")
        self._writer.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))

    def close(self) -> None:
        self._writer.release()


def _path_text(path: Path) -> str:
    """Returns the path for OpenCV, which crashes if it is not UTF-8. FFmpeg may take a relative one for a URL."""
    text = str(path.absolute())
    if text != as_unicode(text):
        raise AroError(f"{path}: a video's path must be UTF-8. Rename it.")
    return text
