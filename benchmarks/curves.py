"""How well a detector's early epochs rank its settings. Repeating the command resumes it.

python benchmarks/curves.py --data aquarium --out curves --settings 64 --imgsz 320 --epochs 100
"""

import json
import math
from pathlib import Path

import click
import numpy as np
from contest import SCRATCH
from harness import hardware, print_table
from scipy.stats import qmc, spearmanr

from aro_cluster.run.spec import RunSpec
from aro_cluster.search.history import Candidate
from aro_cluster.search.search import Search
from aro_cluster.search.space import Space
from aro_cluster.search.stopping import stop_epochs_for
from aro_cluster.trainers.built_in import BuiltInTrainer, detector_space
from aro_cluster.trainers.specs import load_spec
from aro_datasets.dataset.shards import open_dataset
from aro_detector.config.settings import TrainOptions, TrainSettings
from aro_detector.data.loading import TrainingData
from aro_detector.training.startup import start_runtime
from aro_detector.training.trainer import Trainer

_SHARES = (0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5, 0.6, 0.75, 0.9)
_STOP_SHARES = ((0.15, 0.3), (0.25, 0.5), (0.3, 0.6), (0.4, 0.7), (0.5, 0.75))
_ORDERS = 40


def settings_to_record(spec: RunSpec, count: int) -> list[dict]:
    """Settings that spread from the defaults to the whole space, because a search tries both near and far."""
    parameters, defaults = detector_space(spec)
    space = Space(parameters)
    origin = np.array(list(space.encode_known(defaults).values()))
    targets = qmc.Sobol(len(space), rng=spec.seed).random_base2(math.ceil(math.log2(count)))
    reaches = [0, *np.linspace(0.25, 1, count - 1)]
    return [
        defaults | space.decode(origin + reach * (target - origin))
        for reach, target in zip(reaches, targets, strict=False)
    ]


def record(spec: RunSpec, data: str, out: Path, count: int, threads: int) -> list[dict]:
    """The hyperparameters and each epoch's fitness, for each setting that did not diverge."""
    images, curves, options = None, [], BuiltInTrainer.settings(spec)
    for number, values in enumerate(settings_to_record(spec, count)):
        file = out / f"{options.model}-{options.imgsz}-{spec.epochs}-{number}of{count}.json"
        if not file.exists():
            settings = TrainSettings(**options.train_options() | {"seed": number}, hyperparameters=values)
            runtime = start_runtime(threads, settings, 0)
            images = images or TrainingData(open_dataset(data), options.imgsz, runtime.device, "none")
            try:
                curve = [spec.fitness.of(point) for point in Trainer(images, settings, runtime).epochs()]
            except FloatingPointError:
                curve = None
            file.write_text(json.dumps({"hyperparameters": values, "fitness": curve}))
        curves.append(json.loads(file.read_text()))
    return [curve for curve in curves if curve["fitness"]]


def rankings(curves: np.ndarray) -> list[dict[str, object]]:
    count, epochs = curves.shape
    order = np.argsort(-curves[:, -1])
    better_half, best_quarter = order[: count // 2], order[: max(count // 4, 1)]
    rows = []
    for epoch in sorted({max(round(share * epochs), 1) for share in _SHARES}):
        early, final = curves[:, epoch - 1], curves[:, -1]
        kept = (early[best_quarter] >= np.median(early)).sum()
        rows.append(
            {
                "Epoch": f"{epoch} ({epoch / epochs:.0%})",
                "Spearman, all": f"{spearmanr(early, final).statistic:.2f}",
                "Spearman, better half": f"{spearmanr(early[better_half], final[better_half]).statistic:.2f}",
                "Best quarter above the median": f"{kept} of {len(best_quarter)}",
                "Rank of the winner": (early > early[order[0]]).sum() + 1,
            }
        )
    return rows


def replay(
    spec: RunSpec, settings: list[dict], curves: np.ndarray, stop_epochs: tuple[int, ...], order: list[int]
) -> tuple[int, list[int]]:
    """The product's stopping rule on the recorded curves. Returns the epochs spent and the complete settings."""
    space, complete = Space(detector_space(spec)[0]), []
    search = Search(
        space, budget=2 * len(order), seed=0, given=settings[:1], epochs=spec.epochs, stop_epochs=stop_epochs
    )
    for trial in order:
        position = tuple(space.encode_known(settings[trial]).values())
        search.start(Candidate(trial, 0, None, "random" if trial else "given", position, settings[trial]))
        for epoch in stop_epochs:
            search.observe(trial, epoch, curves[trial, epoch - 1])
            if not search.goes_on(trial, epoch):
                search.tell(trial, None, epoch, stopped=True)
                break
        else:
            search.tell(trial, curves[trial, -1])
            complete.append(trial)
    return search.spent, complete


def savings(spec: RunSpec, settings: list[dict], curves: np.ndarray) -> list[dict[str, object]]:
    rng, best, rows = np.random.default_rng(0), np.argsort(-curves[:, -1]), []
    orders = [[0, *rng.permutation(range(1, len(curves))).tolist()] for _ in range(_ORDERS)]
    for shares in _STOP_SHARES:
        stop_epochs = stop_epochs_for(spec.epochs, shares)
        spent, complete = zip(
            *(replay(spec, settings, curves, stop_epochs, order) for order in orders), strict=True
        )
        rows.append(
            {
                "Stop epochs": ", ".join(f"{share:.0%}" for share in shares),
                "Epochs saved": f"{1 - np.mean(spent) / curves.size:.0%}",
                "Winner kept": f"{np.mean([best[0] in kept for kept in complete]):.0%}",
                "Best three kept": f"{np.mean([np.isin(best[:3], kept) for kept in complete]):.0%}",
            }
        )
    return rows


@click.command(help=__doc__)
@click.option("--data", required=True)
@click.option("--out", required=True, type=click.Path(file_okay=False, path_type=Path))
@click.option("--settings", "count", default=64, type=click.IntRange(4))
@click.option("--model", default=TrainOptions().model)
@click.option("--imgsz", default=320)
@click.option("--epochs", default=100)
@click.option("--threads", type=int)
def main(data: str, out: Path, count: int, threads: int | None, **options: object) -> None:
    machine, spec = hardware(), load_spec(None, options | SCRATCH)
    out.mkdir(parents=True, exist_ok=True)
    recorded = record(spec, data, out, count, threads or machine.cores)
    curves = np.array([each["fitness"] for each in recorded])
    click.echo(f"{machine.description}; {count - len(curves)} of {count} settings diverged\n")
    print_table(rankings(curves))
    print_table(savings(spec, [each["hyperparameters"] for each in recorded], curves))


if __name__ == "__main__":
    main()
