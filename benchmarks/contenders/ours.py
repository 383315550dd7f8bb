"""Our trials, through the trainer and the trial function that `aro search` uses, checkpoints included."""

import timeit
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from aro_cluster.driver.trial import run_trial
from aro_cluster.run.checkpoints import checkpoint_key
from aro_cluster.run.records import TrialEnded
from aro_cluster.trainers import Assignment
from aro_cluster.trainers.built_in import BuiltInTrainer
from aro_cluster.trainers.specs import load_spec
from aro_datasets.dataset.shards import open_dataset, write_shards
from aro_datasets.storage.cache import publish
from aro_datasets.storage.store import FolderStore
from aro_detector.data.shapes import usual_size
from aro_detector.device.compilation import compiled
from aro_detector.device.lanes import Lane
from aro_detector.families.detector import build_model
from aro_detector.training.trainer import Trainer
from contenders.aro_train import detections_by_split
from contenders.job import Job, Outcome, Point


class _Remembering:
    """Keeps the last trainer, whose weights are scored afterwards."""

    def __init__(self, built_in: BuiltInTrainer) -> None:
        self._built_in = built_in

    def start(self, assignment: Assignment, checkpoint: bytes | None) -> object:
        training = self._built_in.start(assignment, checkpoint)
        self.trainer: Trainer = training.trainer
        return training


def floor_seconds(trainer: Trainer) -> float:
    """Time the bare network, with the same precision, graph capture and compilation as the trials."""
    data, runtime, architecture, batch = trainer.spec[:4]
    lane, size = Lane(runtime.device), usual_size(data.train.decoded, trainer.spec.shape)

    def measure() -> float:
        model = build_model(architecture, len(data.classes)).to(runtime.device)
        images = torch.rand(batch, *size, 3, device=runtime.device).permute(0, 3, 1, 2)

        def forward() -> torch.Tensor:
            with runtime.autocast():
                return sum(each.mean() for each in model.training_outputs(images, None, None) if each is not None)

        loss = compiled(forward) if runtime.compiled else forward

        def backward() -> object:
            return torch.autograd.grad(loss(), [each for each in model.parameters() if each.requires_grad])

        step = lane.captured(backward) if runtime.graphs else backward
        return min(timeit.repeat(lambda: (step(), step(), lane.wait()), number=1, repeat=4)) / 2

    return lane.submit(measure, alone=True).result()


def main(job: Job) -> None:
    options = {name: value for name, value in job.options.items() if name != "packed"}
    spec = load_spec(None, {"model": job.model, "epochs": job.epochs, "imgsz": job.imgsz, **options})
    store = FolderStore(Path(job.folder, "run"))
    shards = write_shards(open_dataset(job.data), FolderStore(Path(job.folder, "shards")))
    first_began = job.now()  # The first trial pays for loading the pretrained start.
    if start := BuiltInTrainer.starting_file(spec):
        spec = spec.with_options(weights=publish(store, "start", start.data, start.suffix))
    built_in = BuiltInTrainer(spec, store.location, shards.location, shards.manifest)
    ends, (_, defaults) = [], built_in.space(spec, shards.manifest.summary)

    def assignment(trial: int, length: int) -> Assignment:
        return Assignment(trial, 0, defaults | {"batch": job.batch}, length, spec.fitness, job.threads)

    def trials(lane: int) -> tuple[list[float], Point, list[Point], Trainer]:
        seconds, remembering = [], _Remembering(built_in)
        for length in job.lengths:
            began = job.now() if seconds else first_began
            *epochs, (end, event) = (
                (job.now(), each) for each in run_trial(remembering, assignment(lane, length), store)
            )
            assert isinstance(event, TrialEnded) and event.status == "complete", event.traceback or event.cause
            store.delete(checkpoint_key(lane))
            seconds.append(end.seconds - began.seconds)
            ends.append(end)
        curve = [
            Point(at.seconds, at.cpu_seconds, each["map50"], each["map50_95"])
            for (at, _), each in zip(epochs, event.curve, strict=True)
        ]
        return seconds, began, curve, remembering.trainer

    count = built_in.trials_at_once(assignment(0, job.epochs), job.options.get("packed", 1))
    with ThreadPoolExecutor(count) as pool:
        others = [pool.submit(trials, lane) for lane in range(1, count)]
        seconds, began, curve, trainer = trials(0)
        lanes = [seconds, *(other.result()[0] for other in others)]
    gpu_bytes = torch.cuda.max_memory_reserved() if torch.cuda.is_available() else 0
    detections = detections_by_split(job, trainer.weights())
    floor = floor_seconds(trainer) if job.floor and count == 1 else 0.0
    mode = trainer.runtime.mode
    Outcome(ends[0], lanes, began, curve, detections, gpu_bytes, floor, mode).write(job.folder)


if __name__ == "__main__":
    main(Job.given())
