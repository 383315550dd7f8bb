"""Reading and writing videos."""

from collections.abc import Iterator
from pathlib import Path
from typing import cast

import cv2

from aro_datasets.enhancement import Image
from aro_datasets.errors import AroError
from aro_datasets.text import as_unicode

_USUAL_FRAME_RATE = 25.0


class Video:
    def __init__(self, path: Path) -> None:
        self._path, self._capture = path, cv2.VideoCapture(_path_text(path))
        self._capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
        self.frame_rate = self._capture.get(cv2.CAP_PROP_FPS) or _USUAL_FRAME_RATE

    def frames(self) -> Iterator[Image]:
        count = 0
        while (frame := self._capture.read()[1]) is not None:
            count += 1
            yield cast(Image, cv2.cvtColor(frame, cv2.COLOR_BGR2RGB))
        if not count:
            raise AroError(f"{self._path}: not a readable video. Replace or remove it.")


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
    """Absolute, so that FFmpeg cannot take it for an address. OpenCV crashes on a name that is not UTF-8."""
    text = str(path.absolute())
    if text != as_unicode(text):
        raise AroError(f"{path}: a video's path must be UTF-8. Rename it.")
    return text
