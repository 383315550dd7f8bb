"""Checks our commands, the CUDA tests and the speed targets on one GPU, with the dataset DATA.

Each part has its own processes and time limit. The folder --out gets summary.txt, results.jsonl and log.txt,
which grow as the parts go. The exit status is 1 unless all parts pass. A missed target is only reported.

It uses no network. The parts that train the pretrained default need it in the Hugging Face cache, or --start.
"""

import os
import resource
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import click
import msgspec

from aro_datasets.dataset.shards import open_dataset
from aro_datasets.errors import AroError, refuse_unknown
from gpu_check.results import LOG, summary
from gpu_check.runner import Part, Stage, run_stages
from gpu_check.task import Sizes, Task

_ON_GPU = Sizes(
    batch=16,
    imgsz=640,
    train_epochs=8,
    search_imgsz=320,
    search_epochs=3,
    budget=12,
    timed_epochs=4,
    accuracy_epochs=50,
)
_ON_CPU = Sizes(batch=64, imgsz=64, train_epochs=3, search_imgsz=64, search_epochs=1, budget=3, timed_epochs=2)
_GPU_SECONDS, _CPU_SECONDS = 555, 1800
_FIND_GPU = "import torch; raise SystemExit(not torch.cuda.is_available())"
_PRETRAINED = "train-pretrained", "accuracy"
_FIND_START = """
from aro_detector.config.settings import TrainOptions
from aro_detector.training.starting_weights import starting_weights
starting_weights(TrainOptions())
"""


def _stages(part: Callable[..., Part]) -> list[Stage]:
    """All stages, the most important first. Their seconds are shares of the whole time."""
    precisions = "bf16", "fp16", "fp32"
    tests = [part(f"tests-{each}", "cuda_tests:run", f"{each} and not compiled") for each in precisions]
    # Compiling takes minutes and leaves the GPU idle, so it goes on beside all that is not timed.
    compiling = [
        part("self-check-compiled", "commands:compiled_self_check"),
        part("tests-compiled", "cuda_tests:run", "compiled"),
    ]
    compiling = [each._replace(command=["nice", *each.command]) for each in compiling]
    search = part("search", "commands:search")._replace(logs="ray/session_2*/logs/worker-*.err")
    return [
        Stage(65, [part("doctor", "commands:doctor")]),
        Stage(30, [part("train", "commands:train"), *compiling]),
        Stage(15, [part("eval", "commands:evaluate"), *compiling]),
        Stage(15, [part("predict", "commands:predict"), *compiling]),
        Stage(65, [search, *compiling]),
        Stage(65, [*tests, *compiling]),
        Stage(40, [part("train-pretrained", "commands:train_pretrained")]),
        Stage(80, [part("accuracy", "commands:accuracy")]),
        Stage(35, [part("ours", "speed:time_row")]),
        Stage(55, [part("peer", "speed:time_row")]),
        Stage(60, [part("ours-packed", "speed:time_row")]),
        Stage(60, [part("peer-packed", "speed:time_row")]),
    ]


def _chosen(stages: list[Stage], names: tuple[str, ...], seconds: float, start: str | None) -> list[Stage]:
    """The named parts, or all that this machine has the weights for, with the whole time shared among them."""
    known = {part.name: part for stage in stages for part in stage.parts}
    refuse_unknown(names, known, "part")
    wanted = set(names or known)
    if not (names or start) and (problem := _why_no_start()):
        click.echo(f"Left out: {' and '.join(_PRETRAINED)}, which need --start here. {problem}")
        wanted -= set(_PRETRAINED)
    kept = [(stage.seconds, [part for part in stage.parts if part.name in wanted]) for stage in stages]
    total = sum(share for share, parts in kept if parts)
    return [Stage(seconds * share / total, parts) for share, parts in kept if parts]


def _why_no_start() -> str | None:
    """The error, if the default's pretrained network cannot be loaded."""
    done = subprocess.run([sys.executable, "-c", _FIND_START], capture_output=True, text=True)
    return done.stderr.strip().rpartition("\n")[2] or "It did not load." if done.returncode else None


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, resolve_path=True))
@click.option(
    "--out", default="runs/gpu-check", show_default=True, type=click.Path(file_okay=False, path_type=Path)
)
@click.option("--cpu", is_flag=True, help="Rehearse on the CPU, with small sizes. The CUDA tests then skip.")
@click.option("--part", "names", multiple=True, help="Run only the parts of these names.")
@click.option("--seconds", type=click.IntRange(1), help=f"For all parts.  [default: {_GPU_SECONDS} on a GPU]")
@click.option(
    "--start",
    type=click.Path(exists=True, file_okay=False, resolve_path=True),
    help="A folder with the default's pretrained backbone.",
)
def main(data: str, out: Path, cpu: bool, names: tuple[str, ...], seconds: int | None, start: str | None) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # End the running parts, as on Ctrl-C.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A part that is out of time is aborted.
    with tempfile.TemporaryDirectory() as scratch:

        def part(name: str, function: str, *arguments: str) -> Part:
            task = Task(name, data, not cpu, _ON_CPU if cpu else _ON_GPU, str(out.resolve()), scratch, start)
            encoded = msgspec.json.encode(task).decode()
            return Part(name, [sys.executable, "-m", "gpu_check.part", function, encoded, *arguments])

        # An empty cache makes the self-check run. With one GPU in sight, trials at once are packed trials.
        first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
        os.environ.update(
            ARO_CACHE_DIR=f"{scratch}/cache", RAY_TMPDIR=scratch, CUDA_VISIBLE_DEVICES="" if cpu else first_gpu
        )
        os.environ["HF_HUB_OFFLINE"] = "1"
        try:
            stages = _chosen(_stages(part), names, seconds or (_CPU_SECONDS if cpu else _GPU_SECONDS), start)
            open_dataset(data).refuse_errors()
        except AroError as error:
            raise click.ClickException(str(error)) from error
        if not cpu and subprocess.run([sys.executable, "-c", _FIND_GPU]).returncode:
            raise click.ClickException("torch sees no GPU. Ask `aro doctor` why, or rehearse with --cpu.")
        out.mkdir(parents=True, exist_ok=True)
        passed = run_stages(stages, out, Path(scratch))
    click.echo(summary(out))
    if not passed:
        raise click.ClickException(f"Not every part passed. See {out / LOG}.")
    click.echo("The rehearsal passed. Nothing ran on a GPU." if cpu else "Every part passed.")


if __name__ == "__main__":
    main(prog_name="gpu-check")
