"""Searches a detector's settings, and writes the export and the report. Without a dataset, it draws a tiny one."""

import sys
from pathlib import Path

from aro_cluster import api
from aro_datasets.synthetic import generate

if __name__ == "__main__":
    data = Path(sys.argv[1] if sys.argv[1:] else "drawn-images")
    if not sys.argv[1:]:
        generate(data, train=16, val=8, size=64)
    # From scratch, so that it needs no download. Leave out `model` and `backbone` for real images.
    api.search(data=data, out="runs/example", model="yolov5-n", backbone="none", imgsz=64, epochs=2, budget=2)
    results = api.open_run("runs/example")
    results.export("best.yaml")
    results.report("report.html")
    print(results.epochs().select(["trial", "epoch", "map50"]))
