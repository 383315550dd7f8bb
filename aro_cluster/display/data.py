"""Reads a dataset, showing its progress and what was found."""

from aro_cluster.display.output import note, progress_bar, table
from aro_datasets.dataset.shards import open_dataset
from aro_datasets.schema import Dataset, Splitting, Summary


def open_with_progress(source: str, splitting: Splitting | None = None) -> Dataset:
    with progress_bar("Checking images") as advance:
        return open_dataset(source, advance, splitting)


def read_dataset(source: str, splitting: Splitting | None = None) -> Dataset:
    return announced(open_with_progress(source, splitting))


def announced(dataset: Dataset) -> Dataset:
    """Refuses a dataset with errors. Of any other, it says what it holds, what was corrected, and what leaks."""
    dataset.refuse_errors()
    summary = dataset.summary
    counts = ", ".join(f"{each.images} {split}" for split, each in summary.splits.items())
    note(f"Data: {counts} images; {len(summary.classes)} classes.")
    for each in summary.notes:
        note(f"  {each.what}: {each.count}")
    for leak in summary.leaks:
        note(leak)
    return dataset


def summary_lines(summary: Summary) -> list[str]:
    splits = summary.splits.values()
    rows: list[tuple[str, list[str] | list[int]]] = [
        ("", list(summary.splits)),
        ("images", [each.images for each in splits]),
        ("backgrounds", [each.backgrounds for each in splits]),
        ("boxes", [each.boxes for each in splits]),
        *(
            (f"  {name}", [each.boxes_per_class[label] for each in splits])
            for label, name in enumerate(summary.classes)
        ),
    ]
    lines = [f"Format: {summary.format}", "", *table([[name, *cells] for name, cells in rows])]
    for each in summary.notes:
        lines += ["", f"{each.what.capitalize()}: {each.count}", *(f"  {place}" for place in each.examples)]
    if summary.leaks:
        lines += ["", *summary.leaks]
    if summary.errors:
        lines += ["", "Errors:", *(f"  {error}" for error in summary.errors)]
    return lines
