"""Ultralytics' trials, from scratch and offline."""

import importlib.util
import json
import os
import shutil
import time
from pathlib import Path
from typing import Any

from contenders.job import Job, Outcome, Point


def import_offline(folder: str, threads: int | None) -> Any:
    """Ultralytics, set to download and report nothing. Without `threads`, it leaves a core idle."""
    settings = Path(folder, "Ultralytics")
    settings.mkdir(parents=True, exist_ok=True)
    fonts = Path(importlib.util.find_spec("matplotlib").origin).parent / "mpl-data/fonts/ttf"
    for wanted in ("Arial.ttf", "Arial.Unicode.ttf"):  # The second is for class names beyond ASCII.
        shutil.copy(fonts / "DejaVuSans.ttf", settings / wanted)
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_CONFIG_DIR=folder)
    if threads:
        os.environ["OMP_NUM_THREADS"] = str(threads)
    import ultralytics
    from ultralytics.engine import trainer
    from ultralytics.utils import torch_utils

    ultralytics.settings.update(sync=False, raytune=False)
    trainer.check_amp = _gains_from_half_precision  # Its own would download weights.
    # It copies its curve into each checkpoint with Polars, which is larger than all else that it needs.
    trainer.BaseTrainer.read_results_csv = lambda self: {}
    torch_utils.NUM_THREADS = threads or torch_utils.NUM_THREADS
    return ultralytics


def _gains_from_half_precision(model: Any) -> bool:
    """That is fp16 on a GPU. On a CPU it is bf16, which is slow where it has to be emulated."""
    import torch

    return next(model.parameters()).is_cuda or bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def main(job: Job) -> None:
    # On a GPU its loaders need the cores.
    ultralytics = import_offline(job.folder, job.threads if job.options and not job.gpu else None)
    import torch

    common: dict[str, Any] = {"data": job.data, "imgsz": job.imgsz, "batch": job.batch, "plots": False}
    common |= {"project": job.folder, "exist_ok": True, "device": 0 if job.gpu else "cpu"}
    seconds, ends, epoch_ends = [], [], []
    for length in job.lengths:
        began = time.time()
        epoch_ends.clear()
        model = ultralytics.YOLO(f"{job.model}.yaml")
        model.add_callback("on_fit_epoch_end", lambda _: epoch_ends.append(time.time()))
        # Its last ten epochs go without mosaics, which would spare a short trial most of its loaders' work.
        schedule = {"epochs": length, "close_mosaic": min(10, length // 5)}
        model.train(pretrained=False, name="trial", **schedule, **common, **job.options)
        ends.append(time.time())
        seconds.append(ends[-1] - began)
    gpu_bytes = torch.cuda.max_memory_reserved() if torch.cuda.is_available() else 0
    ultralytics.YOLO(Path(job.folder, "trial/weights/last.pt")).val(save_json=True, name="scored", **common)
    predictions = Path(job.folder, "scored/predictions.json")
    found = json.loads(predictions.read_text()) if predictions.exists() else []
    detections = [[each["image_id"], *each["bbox"], each["score"], each["category_id"] - 1] for each in found]
    curve = [Point(end - began) for end in epoch_ends[: job.epochs]]
    Outcome(ends[0] - job.launched, [seconds], curve, detections, gpu_bytes).write(job.folder)


if __name__ == "__main__":
    main(Job.given())
