"""Ultralytics' trials, offline: from scratch, or from a pretrained backbone and neck."""

import importlib.util
import json
import os
import shutil
from pathlib import Path
from typing import Any

from contenders.job import Job, Outcome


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


def common_arguments(job: Job) -> dict[str, Any]:
    common = {"data": job.data, "imgsz": job.imgsz, "batch": job.batch, "plots": False}
    return common | {"project": job.folder, "exist_ok": True, "device": 0 if job.gpu else "cpu"}


def closing_epochs(length: int) -> int:
    """Its last ten epochs go without mosaics, which would spare a short trial most of its loaders' work."""
    return min(10, length // 5)


def write_start(ultralytics: Any, job: Job, body: dict[str, Any]) -> Path:
    start, file = ultralytics.YOLO(f"{job.model}.yaml"), Path(job.folder, "start.pt")
    start.model.load_state_dict(body, strict=False)
    start.save(file)
    return file


def _pretrained(ultralytics: Any, job: Job, body: dict[str, Any]) -> Any:
    """The model as a user loads it from a .pt file. Its training fails unless it begins with all of `body`."""

    def check(trainer: Any) -> None:
        held = trainer.model.state_dict()
        same = sum(name in held and held[name].cpu().to(each).equal(each) for name, each in body.items())
        if not 0 < same == len(body):
            raise ValueError(f"Only {same} of the {len(body)} tensors of {job.body} are in {job.model}.")

    model = ultralytics.YOLO(write_start(ultralytics, job, body))
    model.add_callback("on_train_start", check)
    return model


def main(job: Job) -> None:
    # On a GPU its loaders need the cores.
    ultralytics = import_offline(job.folder, job.threads if job.options and not job.gpu else None)
    import torch
    from safetensors.torch import load_file

    common = common_arguments(job)
    seconds, ends, curve = [], [], []

    def note_epoch(trainer: Any) -> None:
        curve.append(job.now(*(float(trainer.metrics[f"metrics/{name}(B)"]) for name in ("mAP50", "mAP50-95"))))

    for length in job.lengths:
        began = job.now()
        curve.clear()
        torch.manual_seed(job.options.get("seed", 0))  # For the head of a pretrained start.
        body = load_file(job.body) if job.pretrained else {}
        model = _pretrained(ultralytics, job, body) if job.pretrained else ultralytics.YOLO(f"{job.model}.yaml")
        model.add_callback("on_fit_epoch_end", note_epoch)
        schedule = {"epochs": length, "close_mosaic": closing_epochs(length)}
        model.train(pretrained=job.pretrained, name="trial", **common, **schedule | job.options)
        ends.append(job.now())
        seconds.append(ends[-1].seconds - began.seconds)
    gpu_bytes = torch.cuda.max_memory_reserved() if torch.cuda.is_available() else 0

    def detect(split: str) -> list[list[float]]:
        trained = ultralytics.YOLO(Path(job.folder, "trial/weights", job.weights))
        trained.val(split=split, save_json=True, name=split, **common)
        predictions = Path(job.folder, split, "predictions.json")
        found = json.loads(predictions.read_text()) if predictions.exists() else []
        return [[each["image_id"], *each["bbox"], each["score"], each["category_id"] - 1] for each in found]

    detections = {split: detect(split) for split in job.splits}
    details = {"ultralytics": ultralytics.__version__, "pretrained_tensors": len(body)}
    Outcome(ends[0], [seconds], began, curve[: job.epochs], detections, gpu_bytes, details=details).write(
        job.folder
    )


if __name__ == "__main__":
    main(Job.given())
