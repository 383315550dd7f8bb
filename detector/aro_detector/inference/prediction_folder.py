"""Predicts on images and videos, and writes the drawn copies. Reading and drawing run on all cores."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from aro_datasets.decoding.sample_ranges import SampleRange
from aro_datasets.enhancement import Image
from aro_datasets.errors import AroError
from aro_datasets.images import in_parallel
from aro_datasets.imaging.drawing import with_boxes, with_heat
from aro_datasets.imaging.media import Medium, write_image
from aro_datasets.imaging.predictions import Prediction
from aro_datasets.imaging.videos import Video, VideoWriter
from aro_datasets.storage.outputs import OutputFolder
from aro_detector.inference.prediction import Boxes, Predictor, Prepared

_BATCH = 32
_BATCH_BYTES = 256 << 20


class _Frame(NamedTuple):
    name: str
    original: Image
    prepared: Prepared
    number: int | None


class _Predicted(NamedTuple):
    frame: _Frame
    boxes: Boxes
    heat: NDArray[np.float32] | None


class PredictionFolder:
    """Collects the predictions for images and videos, and writes their drawn copies into a folder."""

    def __init__(
        self,
        predictor: Predictor,
        folder: OutputFolder,
        draw: bool,
        heatmaps: bool,
        sample_range: SampleRange | None = None,
    ) -> None:
        self._sample_range = sample_range
        self._predictor, self._folder, self._heatmaps = predictor, folder, heatmaps
        self._kinds = ["drawn"] * draw + ["heatmaps"] * heatmaps
        self.predictions: list[Prediction] = []
        self.errors: list[str] = []
        """What could not be read. The rest is still done."""

    def add(self, media: Sequence[Medium], on_files: Callable[[int], None]) -> None:
        self._add_images([each for each in media if not each.is_video], on_files)
        for video in (each for each in media if each.is_video):
            try:
                self._add_video(video)
            except AroError as error:
                self.errors.append(str(error))
            on_files(1)

    def _add_images(self, media: Sequence[Medium], on_files: Callable[[int], None]) -> None:
        def read(medium: Medium) -> _Frame | None:
            image = medium.image(self._sample_range, self.errors)
            return None if image is None else self._frame(medium.name, image)

        def write(predicted: _Predicted) -> None:
            for kind in self._kinds:
                write_image(places[kind, predicted.frame.name], self._picture(kind, predicted))

        places = {
            (kind, each.name): self._folder.image_place(f"{kind}/{each.copy_name}")
            for kind in self._kinds
            for each in media
        }
        for _ in in_parallel(write, self._predicted(filter(None, in_parallel(read, media)))):
            on_files(1)

    def _add_video(self, medium: Medium) -> None:
        video = Video(medium.path)
        frames = in_parallel(lambda each: self._frame(medium.name, each[1], each[0]), video.frames())
        with ExitStack() as stack:
            places = {kind: self._folder.place(f"{kind}/{medium.name}", ".mp4") for kind in self._kinds}
            writers = {
                kind: stack.enter_context(closing(VideoWriter(place, video.frame_rate)))
                for kind, place in places.items()
            }
            for predicted in self._predicted(frames):
                for kind, writer in writers.items():
                    writer.write(self._picture(kind, predicted))
        self.errors += video.faults

    def _frame(self, name: str, image: Image, number: int | None = None) -> _Frame:
        return _Frame(name, image, self._predictor.prepare(image), number)

    def _predicted(self, frames: Iterable[_Frame]) -> Iterator[_Predicted]:
        for batch in _batches(frames):
            for frame, boxes in zip(
                batch, self._predictor.predict_prepared([each.prepared for each in batch]), strict=True
            ):
                self.predictions.append(Prediction(frame.name, frame.number, frame.prepared.original_size, boxes))
                yield _Predicted(frame, boxes, self._predictor.heat(frame.prepared) if self._heatmaps else None)

    def _picture(self, kind: str, predicted: _Predicted) -> Image:
        if kind == "heatmaps" and predicted.heat is not None:
            return with_heat(predicted.frame.original, predicted.heat)
        return with_boxes(predicted.frame.original, predicted.boxes, self._predictor.weights.classes)


def _batches(frames: Iterable[_Frame]) -> Iterator[list[_Frame]]:
    batch: list[_Frame] = []
    for frame in frames:
        batch.append(frame)
        if len(batch) == _BATCH or sum(each.original.nbytes for each in batch) > _BATCH_BYTES:
            yield batch
            batch = []
    yield batch
