"""`aro enhance`: corrects underwater images, and scores the results."""

from pathlib import Path

import click

from aro_cluster.cli.options import EXISTING_PATH, OUTPUT_FOLDER, json_option
from aro_cluster.display.output import note, progress_bar, refuse_unreadable, result, result_json, table


@click.command()
@click.argument("source", type=EXISTING_PATH)
@click.option("--out", required=True, type=OUTPUT_FOLDER, help="A folder for the results.")
@json_option
def enhance(source: Path, out: Path, as_json: bool) -> None:
    """Correct the colour and light of the underwater images in SOURCE, and score them beside CLAHE.

    To train with it, set or search the `enhance` hyperparameter instead.

    \b
    Example:
      aro enhance my-dataset/valid/images --out enhanced
    """
    from aro_datasets.decoding.file_types import MEDIA_SUFFIXES
    from aro_datasets.decoding.sample_ranges import in_words
    from aro_datasets.imaging.enhanced_folder import write_enhanced
    from aro_datasets.imaging.media import list_media, range_of
    from aro_datasets.storage.outputs import OutputFolder

    media = list_media(source, MEDIA_SUFFIXES, out)
    folder = OutputFolder(out, "enhance", (each.path for each in media))
    if sample_range := range_of(media):
        note(f"In the images that are not 8-bit, {in_words(sample_range)}.")
    with folder, progress_bar("Enhancing", len(media)) as advance:
        means, errors, written = write_enhanced(media, folder, advance, sample_range)
    if means:
        note(f"Wrote {written} images, sheet.jpg and scores.parquet to {out}. Mean scores:")
        rows = [[method, *(f"{score:.3f}" for score in scores.values())] for method, scores in means.items()]
        if as_json:
            result_json(means)
        else:
            result("\n".join(table([["", "UIQM", "UCIQE"], *rows])))
    refuse_unreadable(errors)
