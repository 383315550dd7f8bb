"""One training as `aro train` runs it, from reading the data and the pretrained start to writing last.pt."""

from pathlib import Path

import torch

from aro_datasets.dataset.decoded import DecodedSplit
from aro_datasets.dataset.shards import open_dataset
from aro_datasets.text import read_yaml
from aro_detector.inference.evaluation import detect_split
from aro_detector.inference.prediction import Predictor
from aro_detector.training.folder import TrainingFolder
from aro_detector.training.hyp_file import TrainRequest
from aro_detector.training.weights import Weights
from contenders.job import Job, Outcome


def detections_by_split(job: Job, weights: Weights) -> dict[str, list[list[float]]]:
    dataset, predictor = open_dataset(job.data), Predictor(weights)
    return {
        split: detect_split(predictor, DecodedSplit(dataset, split, weights.imgsz, weights.enhance)).tolist()
        for split in job.splits
    }


def main(job: Job) -> None:
    began, folder = job.now(), Path(job.folder, "training")
    flags = {"epochs": job.epochs, "imgsz": job.imgsz, "threads": job.threads} | job.options
    request, dataset = TrainRequest(None, flags), open_dataset(job.data)
    training = TrainingFolder(dataset, request.settings(dataset.summary.splits["train"].images), folder)
    curve = [job.now(epoch["map50"], epoch["map50_95"]) for epoch in training.epochs()]
    end = job.now()
    gpu_bytes = torch.cuda.max_memory_reserved() if torch.cuda.is_available() else 0
    detections = detections_by_split(job, Weights.from_bytes((folder / job.weights).read_bytes(), job.weights))
    details = read_yaml(folder / "settings.yaml")
    lanes, mode = [[end.seconds - began.seconds]], training.runtime.mode
    Outcome(end, lanes, began, curve, detections, gpu_bytes, mode=mode, details=details).write(job.folder)


if __name__ == "__main__":
    main(Job.given())
