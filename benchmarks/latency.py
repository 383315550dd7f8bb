"""The time of one image under onnxruntime, on one thread, for each start and the peer. It needs no training.

\b
    python benchmarks/latency.py --imgsz 320 --row peer --row default

Every row is fused and exported by the same call, with boxes decoded and not suppressed. The rows take turns, and
are timed in CPU time, so that other work on the machine weighs little and on all alike.
"""

import statistics
import tempfile
import time
import timeit
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click
import msgspec
import onnxruntime
import torch
from contenders.peer import import_offline
from contest import pretrained_peer
from harness import hardware, print_table
from start_rows import PEER, RESULTS, append_line, row_option, settings_by_row

from aro_detector.inference.onnx_export import Decoding, exported
from aro_detector.inference.stand_in import StandIn
from aro_detector.inference.timing import one_image
from aro_detector.training.hyp_file import load_train_settings


class Latency(msgspec.Struct, frozen=True):
    """One line of the results."""

    row: str
    settings: dict[str, Any]
    imgsz: int
    classes: int
    machine: str
    parameters: int
    ms: float
    peer_ms: float | None
    """In the same run."""


def our_network(flags: dict[str, Any], classes: int) -> torch.nn.Module:
    settings = load_train_settings(None, flags)
    return Decoding(StandIn.downloaded(settings, classes).model, settings.imgsz)


def peer_network(classes: int, folder: str) -> torch.nn.Module:
    import_offline(folder, 1)
    from ultralytics.nn.tasks import DetectionModel

    model = (
        DetectionModel(f"{pretrained_peer(1).model}.yaml", nc=classes, verbose=False).eval().fuse(verbose=False)
    )
    head = model.model[-1]
    head.export, head.format = True, "onnx"  # As its exporter does, for the decoded boxes alone.
    return model


def on_one_thread(network: torch.nn.Module, imgsz: int) -> Callable[[], object]:
    """A call that runs the network's export on one image."""
    image = torch.rand(1, 3, imgsz, imgsz)
    with torch.no_grad():
        network.eval()(image)  # The peer makes its grid on the first call.
        graph = exported(network, image).model_proto.SerializeToString()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    # The activations of the untrained peer may fade to denormal numbers, which are slow.
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    return one_image(graph, imgsz, options)


def milliseconds(calls: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Each call's median. In a turn it runs twice, and the first only refills the processor's caches."""
    turns = [
        {name: timeit.repeat(call, timer=time.thread_time, number=1, repeat=2)[-1] for name, call in calls.items()}
        for _ in range(rounds)
    ]
    return {name: round(1000 * statistics.median(turn[name] for turn in turns), 3) for name in calls}


@click.command(help=__doc__)
@click.option("--imgsz", default=320)
@click.option("--classes", default=7)
@click.option("--rounds", default=15)
@row_option
@click.option("--results", default=RESULTS / "latency.jsonl", type=click.Path(path_type=Path))
def main(imgsz: int, classes: int, rounds: int, rows: Sequence[str], results: Path) -> None:
    chosen, calls, parameters = settings_by_row(rows), {}, {}
    sizes = {name: settings.get("imgsz", imgsz) for name, settings in chosen.items()}
    with tempfile.TemporaryDirectory() as scratch:
        for name, settings in chosen.items():
            flags = settings | {"imgsz": sizes[name]}
            network = peer_network(classes, scratch) if name == PEER else our_network(flags, classes)
            parameters[name] = sum(each.numel() for each in network.parameters())
            calls[name] = on_one_thread(network, sizes[name])
    times, machine = (
        milliseconds(calls, rounds),
        f"{hardware().description}, onnxruntime {onnxruntime.__version__}",
    )
    peer, table = times.get(PEER), []
    for name, ms in times.items():
        append_line(
            results, Latency(name, chosen[name], sizes[name], classes, machine, parameters[name], ms, peer)
        )
        figures = {"Row": name, "px": sizes[name], "Parameters": f"{parameters[name]:,}", "ms": f"{ms:.2f}"}
        table.append(figures | {"Over the peer": f"{ms / peer:.2f}" if peer else ""})
    click.echo(f"{machine}\n")
    print_table(table)


if __name__ == "__main__":
    main()
