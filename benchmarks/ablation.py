"""Both papers' ablation tables, on any dataset. Repeating the command resumes it.

python benchmarks/ablation.py --data aquarium --out ablation --imgsz 320 --epochs 50
"""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import click
from contest import SCRATCH
from harness import hardware, print_table

from aro_datasets.errors import refuse_unknown
from aro_datasets.text import to_yaml
from aro_detector.families.yolo import PARTS

_LITE_NECK = ("gfpn", "csa", "atrous", "softpool")


def rows(size: str, lite_size: str) -> dict[str, dict[str, Any]]:
    """Each row's settings.

    All start from scratch with the papers' recipe. Preprocessing is off wherever a row does not name it.
    """
    wbi, lite = {"model": f"wbi-yolosf-{size}"}, {"model": f"msff-lite-{lite_size}"}
    enhance, paste = {"enhance": "underwater"}, {"copy_paste": 0.5}

    def lite_with(*kept: str) -> dict[str, Any]:
        return lite | {"without": [part for part in _LITE_NECK if part not in kept]}

    own = {
        "wbi": wbi,
        "wbi+enhance": wbi | {"hyperparameters": enhance},
        "wbi+paste": wbi | {"hyperparameters": paste},
        "wbi+enhance+paste": wbi | {"hyperparameters": enhance | paste},
        "yolov5": {"model": f"yolov5-{size}"},
        "yolov5-siou-varifocal": {"model": f"yolov5-{size}", "without": ["siou", "varifocal"]},
        **{f"wbi-{part}": wbi | {"without": [part]} for part in PARTS["wbi-yolosf"]},
        "wbi-bifpn-aux": wbi | {"without": ["bifpn", "aux"]},
        **{f"wbi.{other}": {"model": f"wbi-yolosf-{other}"} for other in "nsml" if other != size},
        "lite": {"model": f"yolov5-lite-{lite_size}"},
        **{f"lite+{part}": lite_with(part) for part in _LITE_NECK[:3]},
        "msff-softpool": lite_with(*_LITE_NECK[:3]),
        "msff": lite,
        **{f"msff-{part}": lite | {"without": [part]} for part in ("rep", "bfn", "focal")},
    }
    return {name: settings | SCRATCH | {"recipe": "paper"} for name, settings in own.items()}


def aro(*arguments: object) -> Any:
    done = subprocess.run(
        [sys.executable, "-m", "aro_cluster", *map(str, arguments), "--json"], capture_output=True
    )
    if done.returncode:
        raise click.ClickException(done.stderr.decode())
    return json.loads(done.stdout)


@click.command(help=__doc__)
@click.option("--data", required=True)
@click.option("--out", required=True, type=click.Path(file_okay=False, path_type=Path))
@click.option("--imgsz", default=640)
@click.option("--epochs", default=100)
@click.option("--seed", default=0)
@click.option("--size", default="n", help="Of WBi-YOLOSF and YOLOv5.")
@click.option("--lite-size", default="g")
@click.option("--jobs", default=1, help="Trainings at once.")
@click.option("--row", "chosen", multiple=True, help="Run only the rows of these names.")
def main(data: str, out: Path, size: str, lite_size: str, jobs: int, chosen: tuple[str], **common: int) -> None:
    known, machine = rows(size, lite_size), hardware()
    refuse_unknown(chosen, known, "row")
    out.mkdir(parents=True, exist_ok=True)

    def train(name: str) -> str:
        settings = out / f"{name}.yaml"
        settings.write_text(to_yaml(known[name] | common | {"threads": max(1, machine.cores // jobs)}))
        return aro("train", "--data", data, "--hyp", settings, "--out", out / name)["last"]["weights"]

    with ThreadPoolExecutor(jobs) as pool:
        trained = dict(zip(chosen or known, pool.map(train, chosen or known), strict=True))
    columns = {"map50": ".3f", "map50_95": ".3f", "f1": ".3f", "parameters": ",", "gflops": ".2f", "fps": ".0f"}
    table = []
    for name, weights in trained.items():  # One at a time, for the sake of the frame rate.
        scores = aro("eval", weights, "--data", data)
        table.append({"Row": name} | {column: format(scores[column], form) for column, form in columns.items()})
    click.echo(f"{machine.description}\n")
    print_table(table)


if __name__ == "__main__":
    main()
