"""Ultralytics' `model.tune()` from its pretrained start, until it is ended. Its trainings run this module too."""

import os
import sys
from pathlib import Path

from contenders.job import Job
from contenders.peer import common_arguments, import_offline, write_start

ITERATIONS = Path("tune", "tune_results.ndjson")
_ENDLESS = 100_000


def main(job: Job) -> None:
    ultralytics = import_offline(job.folder, None if job.gpu else job.threads)
    from safetensors.torch import load_file

    # Plain `yolo train` would leave a core idle, and download weights to check its precision.
    ultralytics.cfg._YOLO_CLI_COMMAND[1:] = ["-m", "contenders.peer_tune"]
    model = ultralytics.YOLO(write_start(ultralytics, job, load_file(job.body)))
    model.tune(
        iterations=_ENDLESS, epochs=job.epochs, name=ITERATIONS.parent.name, **common_arguments(job), **job.options
    )


def yolo_command() -> None:
    threads = int(os.environ["OMP_NUM_THREADS"]) if "device=cpu" in sys.argv else None
    import_offline(os.environ["YOLO_CONFIG_DIR"], threads).cfg.entrypoint()


if __name__ == "__main__":
    if sys.argv[1] == "train":
        yolo_command()
    else:
        main(Job.given())
