"""Enhanced copies of images, with a before-and-after sheet and their quality scores."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from aro_datasets.decoding.sample_ranges import SampleRange
from aro_datasets.enhancement import Image, clahe, enhance
from aro_datasets.images import in_parallel
from aro_datasets.imaging.drawing import tile
from aro_datasets.imaging.media import Medium, write_image
from aro_datasets.imaging.quality import uciqe, uiqm
from aro_datasets.storage.outputs import OutputFolder
from aro_datasets.storage.parquet import parquet_bytes
from aro_datasets.text import as_unicode

_ON_THE_SHEET = 8


class Enhanced(NamedTuple):
    mean_scores: dict[str, dict[str, float]]
    """By method, then by measure."""
    errors: list[str]
    written: int


def write_enhanced(
    media: Sequence[Medium],
    folder: OutputFolder,
    on_images: Callable[[int], None],
    sample_range: SampleRange | None = None,
) -> Enhanced:
    """Writes the copies, the sheet and the scores. Files that cannot be read are returned as errors."""
    errors = [
        f"{each.path}: a video. Save its frames as images to enhance them." for each in media if each.is_video
    ]
    on_images(len(errors))
    media = [each for each in media if not each.is_video]
    shown = set(np.linspace(0, len(media) - 1, _ON_THE_SHEET).round().astype(int).tolist())

    def work(job: tuple[int, Medium, Path]) -> tuple[list[dict[str, Any]], Image | None] | None:
        index, medium, place = job
        if (original := medium.image(sample_range, errors)) is None:
            return None
        versions = {"original": original, "clahe": clahe(original), "underwater": enhance(original)}
        write_image(place, versions["underwater"])
        name = as_unicode(medium.name)
        rows = [
            {"image": name, "method": method, "uiqm": uiqm(image), "uciqe": uciqe(image)}
            for method, image in versions.items()
        ]
        if index not in shown:
            return rows, None
        return rows, np.vstack([tile(image, method) for method, image in versions.items()])

    scores, columns, written = [], [], 0
    jobs = (
        (index, medium, folder.image_place(f"images/{medium.copy_name}")) for index, medium in enumerate(media)
    )
    for outcome in in_parallel(work, jobs):
        on_images(1)
        if outcome:
            written += 1
            scores += outcome[0]
            columns += [] if outcome[1] is None else [outcome[1]]
    if columns:
        write_image(folder.place("sheet.jpg"), np.hstack(columns))
    if scores:
        folder.place("scores.parquet").write_bytes(parquet_bytes(scores))
    means = {
        method: {
            measure: float(np.mean([row[measure] for row in scores if row["method"] == method]))
            for measure in ("uiqm", "uciqe")
        }
        for method in dict.fromkeys(row["method"] for row in scores)
    }
    return Enhanced(means, errors, written)
