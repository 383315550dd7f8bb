"""Learns the search's knowledge from the table, and checks it on each dataset with that dataset left out.

\b
    cd benchmarks && python -m table.learn
"""

import itertools
import math
from collections.abc import Sequence

import click
import msgspec
import numpy as np
from harness import print_table
from scipy.optimize import least_squares
from start_rows import RESULTS, read_lines
from starts import Training

from aro_cluster.search.staged.beliefs import FLOOR, loss_terms, score_belief, table_of
from aro_cluster.search.staged.levers import Levers, Network, Regime, Shortfall, Work
from aro_cluster.trainers.staged.knowledge import FILE, Knowledge, KnownNetwork, unit_length, unit_size
from aro_detector.config.recipes import DEFAULT_BACKBONE, DEFAULT_MODEL
from aro_detector.config.settings import Fitness, TrainOptions
from aro_detector.data.views import new_views
from table.rows import DATASETS, MOVED, Row, Setting, read_table

_DEFAULT = DEFAULT_MODEL, DEFAULT_BACKBONE
_DEFAULT_GFLOPS_PER_MEGAPIXEL = 230
"""At 320 px, as `aro doctor --latency` counts them."""
_EXPECTED_AXES = "lr", "class_gain", "box_gain", "momentum", "feature_drop", "weight_decay", "ema", "batch"
"""Until the table has more changes than axes: those on which the tuned recipe gained most."""
_POWERS, _LOSS = np.array([1.3, 0.9, 0.5]), 0.3
"""Where the fit starts, and what it is drawn towards."""
_NETWORK_SPREADS = 0.03, 0.3, 0.4
"""No training is near its network's level, so the levels are held together."""
_OPENINGS = 3
_RIDGE = 0.1


def with_starts(rows: Sequence[Row]) -> list[Row]:
    """Adds the long trainings of starts.py that took the recipe's values."""
    facts = {each.setting.data: each for each in rows if not each.setting.images}
    added = []
    for each in read_lines(RESULTS / "starts.jsonl", Training):
        known, how = facts.get(each.conditions.data), each.conditions
        if known and each.row != "peer" and each.settings.keys() <= {"model", "backbone"}:
            options = TrainOptions(**each.settings)
            if options.architecture.family.is_pretrained:
                continue
            setting = Setting(how.data, options.model, options.backbone, how.imgsz, how.epochs)
            fitness = [Fitness().of(msgspec.structs.asdict(point)) for point in each.curve]
            seconds = np.diff([0, *(point.cpu_seconds for point in each.curve)]).tolist()
            added.append(
                msgspec.structs.replace(
                    known, setting=setting, device=how.machine, fitness=fitness, seconds=seconds
                )
            )
    return [*rows, *added]


def score_of(row: Row) -> float:
    return math.log(FLOOR + row.final_fitness)


def scale_rows(rows: Sequence[Row]) -> list[Row]:
    """The trainings on all images with the recipe's values."""
    return [each for each in rows if not (each.setting.moves or each.setting.images)]


def _ratios(rows: Sequence[Row]) -> np.ndarray:
    units = [(unit_size(each.box_side), unit_length(each.images)) for each in rows]
    return np.array(units) / [(each.setting.imgsz, each.setting.epochs) for each in rows]


def _indices(keys: Sequence[object], first: Sequence[object] = ()) -> tuple[list, np.ndarray]:
    distinct = list(dict.fromkeys([*first, *keys]))
    return distinct, np.array([distinct.index(each) for each in keys])


def fit_scores(rows: Sequence[Row]) -> tuple[dict[tuple[str, str], Shortfall], tuple[float, ...]]:
    """Fits the powers and each network's shortfall. Each dataset has its own level and its own factors."""
    networks, network = _indices([each.setting.network for each in rows], [_DEFAULT])
    datasets, dataset = _indices([each.setting.data for each in rows])
    ratios, scores = _ratios(rows), np.array(list(map(score_of, rows)))

    def parts(x: np.ndarray) -> tuple[np.ndarray, ...]:
        powers, shared, *own = np.split(x, [3, 6, 6 + 3 * len(datasets)])
        return _POWERS * np.exp(powers), shared, *(each.reshape(-1, 3) for each in own)

    def shortfalls(logs: np.ndarray) -> np.ndarray:
        return np.c_[logs[:, 0], _LOSS * np.exp(logs[:, 1:])]

    def errors(x: np.ndarray) -> np.ndarray:
        powers, shared, of_data, of_network = parts(x)
        each = shortfalls(shared + of_data[dataset] + of_network[network])
        losses = (each[:, 1:] * loss_terms(ratios, powers)).sum(1)
        misses = (each[:, 0] + losses + scores) / (0.03 - 0.05 * scores)
        return np.r_[misses, x[:3] / 0.3, shared, (of_data / 0.5).ravel(), (of_network / _NETWORK_SPREADS).ravel()]

    powers, shared, _, of_network = parts(least_squares(errors, np.zeros(6 + 3 * len(datasets + networks))).x)
    found = zip(networks, shortfalls(shared + of_network).round(3).tolist(), strict=True)
    return {each: Shortfall(*row) for each, row in found}, tuple(powers.round(2).tolist())


def fit_work(rows: Sequence[Row]) -> dict[tuple[str, str], Work]:
    """Fits each network's seconds for an image on the first processor, with a factor for each other one."""
    rows = [each for each in rows if "(cpu)" in each.device]
    networks, network = _indices([each.setting.network for each in rows], [_DEFAULT])
    devices, device = _indices([each.device for each in rows])
    frozen = np.array([TrainOptions(model=model, backbone=backbone).freeze for model, backbone in networks])
    terms, seconds = [], []
    for row in rows:
        setting, pixels = row.setting, row.setting.imgsz**2 / 1e6
        options = TrainOptions(model=setting.model, backbone=setting.backbone, epochs=setting.epochs)
        new = np.array(new_views(options.recipe_values(row.images).get("reuse", 1), setting.epochs))
        times = np.array(row.seconds[1:])  # The first epoch also loads.
        terms.append([(1, pixels, pixels * is_new) for is_new in np.unique(new[1:])])
        seconds.append([np.median(times[new[1:] == is_new]) / row.images for is_new in np.unique(new[1:])])
    counts = list(map(len, terms))
    network, device, terms = network.repeat(counts), device.repeat(counts), np.concatenate(terms)

    def parts(x: np.ndarray) -> tuple[np.ndarray, ...]:
        shared, factors, own = np.split(x, [3, 2 + len(devices)])
        rates = np.exp(shared + own.reshape(-1, 3)) * np.c_[np.ones((len(networks), 2)), frozen]
        return rates, np.r_[0, factors], own

    def errors(x: np.ndarray) -> np.ndarray:
        rates, factors, own = parts(x)
        misses = np.log((rates[network] * terms).sum(1) / np.concatenate(seconds)) + factors[device]
        return np.r_[misses / 0.1, own / 0.7]

    start = np.r_[-4, np.zeros(1 + len(devices) + 3 * len(networks))]
    rates = parts(least_squares(errors, start).x)[0].round(4).tolist()
    return {each: Work(*row) for each, row in zip(networks, rates, strict=True)}


def gains_of(rows: Sequence[Row]) -> dict[tuple, dict[str, float]]:
    """For each dataset and regime, what each change, as JSON, gained over the recipe."""
    tasks: dict[tuple, dict[str, float]] = {}
    for row in (each for each in rows if each.setting.images):
        scores = tasks.setdefault((row.setting.data, row.setting.epochs), {})
        scores[msgspec.json.encode(row.setting.moves).decode()] = score_of(row)
    usable = {task: scores for task, scores in tasks.items() if "{}" in scores and len(scores) > 1}
    return {task: {key: each - scores["{}"] for key, each in scores.items()} for task, scores in usable.items()}


def fit_axes(tasks: dict[tuple, dict[str, float]]) -> list[str]:
    """Ranks the axes by the root mean square of their slopes, which a ridge regression finds for each task."""
    slopes = []
    for gains in tasks.values():
        moves = [(msgspec.json.decode(key), gain) for key, gain in gains.items()]
        x = np.array([[move[name] for name in MOVED] for move, _ in moves if "lr" in move])
        y = np.array([gain for move, gain in moves if "lr" in move])
        if len(y) > len(MOVED) and y.std():
            x, y = x - x.mean(0), (y - y.mean()) / y.std()
            slopes.append(np.linalg.solve(x.T @ x + _RIDGE * np.eye(len(MOVED)), x.T @ y))
    ranked = [MOVED[index] for index in np.argsort(-np.square(slopes).mean(0))] if slopes else []
    return list(dict.fromkeys([*ranked, *_EXPECTED_AXES]))


def fit_openings(tasks: dict[tuple, dict[str, float]]) -> list[dict[str, float]]:
    """Picks changes greedily, each for what it adds to the best of those before it (Wistuba and others, 2015)."""
    keys = [key for key in dict.fromkeys(itertools.chain(*tasks.values())) if '"lr"' in key]
    keys = [key for key in keys if all(key in gains for gains in tasks.values())]
    if len(keys) <= len(MOVED):  # The best of so few would be luck.
        return []
    table = np.array([[gains[key] for gains in tasks.values()] for key in keys])
    best, chosen = np.zeros(table.shape[1]), []
    while len(chosen) < _OPENINGS and (table > best).any():
        index = np.maximum(table, best).sum(1).argmax()
        best = np.maximum(best, table[index])
        chosen.append(msgspec.json.decode(keys[index]))
    return chosen


def learned(rows: Sequence[Row]) -> Knowledge:
    (shortfalls, powers), works, tasks = fit_scores(scale_rows(rows)), fit_work(scale_rows(rows)), gains_of(rows)
    networks = [KnownNetwork(*each, shortfalls[each], works[each]) for each in shortfalls if each in works]
    rate = round(works[_DEFAULT].frozen / _DEFAULT_GFLOPS_PER_MEGAPIXEL, 5)
    return Knowledge(networks, powers, rate, fit_axes(tasks), fit_openings(tasks))


def left_out(rows: Sequence[Row], data: str) -> list[dict[str, str]]:
    """Forecasts a dataset's long trainings as a search would: from the other datasets, and its own small ones."""
    known = learned([each for each in rows if each.setting.data != data])
    names = [(each.model, each.backbone) for each in known.networks]
    own = [each for each in scale_rows(rows) if each.setting.data == data and each.setting.network in names]
    regimes = [Regime(names.index(each.setting.network), each.setting.imgsz, each.setting.epochs) for each in own]
    networks = [
        Network(each.model, each.backbone, "", {}, {}, each.work, each.shortfall) for each in known.networks
    ]
    units = unit_size(own[0].box_side), unit_length(own[0].images)
    levers = Levers(networks, [], (1, 1), regimes[0], False, *units, known.powers, "", "", {})
    scores = [(regime, row.fitness[-1]) for regime, row in zip(regimes, own, strict=True)]
    small = [(regime, score) for regime, score in scores if regime.imgsz == 128 or regime.epochs == 5]
    belief = score_belief(levers, small)
    return [
        {
            "Left out": data,
            "Small trainings": str(len(small)),
            "Large one": f"{' on '.join(names[regime.network])}, {regime.imgsz} px, {regime.epochs} epochs",
            "Forecast": f"{math.exp(belief.mean(table_of([regime]))[0]) - FLOOR:.2f}",
            "Fitness": f"{score:.2f}",
        }
        for regime, score in scores
        if (regime, score) not in small
    ]


@click.command(help=__doc__)
@click.option("--without", type=click.Choice(DATASETS), help="Write knowledge that has not seen this dataset.")
def main(without: str | None) -> None:
    rows = with_starts(read_table())
    known = learned([each for each in rows if each.setting.data != without])
    FILE.write_bytes(msgspec.json.format(msgspec.json.encode(known)) + b"\n")
    print_table([line for data in DATASETS for line in left_out(rows, data)])


if __name__ == "__main__":
    main()
