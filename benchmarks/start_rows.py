"""The starts that `starts.py` and `latency.py` compare, and the files of their results."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import msgspec
from contest import SCRATCH
from ruamel.yaml import YAML

from aro_datasets.errors import refuse_unknown

RESULTS = Path(__file__).parent / "results"
PEER = "peer"
NAMED: dict[str, dict[str, Any]] = {
    PEER: {},
    "default": {},
    "scratch": SCRATCH,
    **{model: {"model": model} for model in ("wbi-yolosf-n", "yolov5-lite-s", "msff-lite-s")},
    "resnet18": {"backbone": "timm/resnet18.a1_in1k"},
    "convnext-atto": {"backbone": "timm/convnext_atto.d2_in1k"},
    "detr": {"model": "hf/facebook/detr-resnet-50"},
}

row_option = click.option(
    "--row",
    "rows",
    multiple=True,
    default=list(NAMED),
    help=f"One of {', '.join(NAMED)}, or NAME={{SETTINGS}} with any settings of `aro train`, in YAML.",
)


def read_lines(file: Path, kind: Any) -> list[Any]:
    return msgspec.json.Decoder(kind).decode_lines(file.read_bytes()) if file.exists() else []


def append_line(file: Path, record: msgspec.Struct) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("ab") as lines:
        lines.write(msgspec.json.encode(record) + b"\n")


def settings_by_row(rows: Sequence[str]) -> dict[str, dict[str, Any]]:
    """Reads each NAME or NAME={SETTINGS}. Settings add to those of a named row."""
    parts = [row.partition("=") for row in rows]
    refuse_unknown([name for name, equals, _ in parts if not equals], NAMED, "row")
    return {name: NAMED.get(name, {}) | (YAML(typ="safe").load(text) or {}) for name, _, text in parts}
