"""aro doctor"""

import platform
import shutil
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from aro_cluster import __version__
from aro_cluster.cli.options import OUTPUT_FILE, flags_of, given, json_option
from aro_cluster.display.output import result, result_json
from aro_datasets.errors import AroError
from aro_detector.config.settings import TrainSettings

if TYPE_CHECKING:
    from aro_detector.training.doctor import Check, Device

_PACKAGES = (
    *("ray", "numpy", "pyarrow", "boto3", "triton", "timm", "transformers", "huggingface-hub", "onnxruntime"),
    *("opencv-python", "opencv-python-headless", "ultralytics", "ultralytics-opencv-headless"),
)


@click.command()
@flags_of(TrainSettings, without=("epochs", "seed"))
@click.option(
    "--latency",
    type=OUTPUT_FILE,
    help="In place of the check, time the searched networks and any that the flags name, and add them to this "
    "file. It is for `aro search --latency-file`.",
)
@click.option(
    "--classes",
    type=click.IntRange(1, 10_000),
    help="With --latency: the most classes for which the times hold.  [default: the file's, or 20]",
)
@json_option
def doctor(latency: Path | None, classes: int | None, as_json: bool, **flags: Any) -> None:
    """Check that this machine trains correctly, and print what a bug report needs.

    \b
    Example:
      aro doctor --model wbi-yolosf-s --imgsz 320
      aro doctor --latency target.yaml
    """
    from aro_detector.training.hyp_file import load_train_settings

    if classes and not latency:
        raise click.UsageError("--classes needs --latency.")
    if latency and flags["threads"]:
        raise click.UsageError("--latency uses onnxruntime's default threads. Leave out --threads.")
    settings = load_train_settings(None, given(flags))
    if latency:
        _time_networks(latency, settings, classes, as_json)
    else:
        _check_machine(settings, as_json)


def _time_networks(file: Path, settings: TrainSettings, classes: int | None, as_json: bool) -> None:
    from aro_detector.inference.target import time_target

    for latencies, flags in time_target(file, settings, classes):
        if not as_json:
            times = ", ".join(f"{ms:g} ms at {size}" for size, ms in latencies.ms[flags].items())
            result(f"{flags}\n  {times}")
    if as_json:
        result_json(latencies)
    else:
        result(f"Wrote {file}, for up to {latencies.classes} classes on {latencies.machine}")


def _check_machine(settings: TrainSettings, as_json: bool) -> None:
    from aro_datasets.host.machine import available_memory, cores, total_memory
    from aro_datasets.storage.cache import cache_folder
    from aro_detector.training.doctor import check, devices, torch_versions

    cache = cache_folder()
    cache.mkdir(parents=True, exist_ok=True)
    report: dict[str, Any] = {
        "versions": {"aro": __version__, "python": platform.python_version(), **torch_versions(), **_installed()},
        "system": platform.platform(),
        "devices": devices(),
        "cores": cores(),
        "memory": {"total": total_memory(), "available": available_memory()},
        "cache": {
            "folder": str(cache),
            "used": sum(file.lstat().st_size for file in cache.rglob("*") if file.is_file()),
            "free": shutil.disk_usage(cache).free,
        },
        "check": None,
    }
    if not as_json:  # First, so that a report has them even if the check fails.
        result("\n".join(_machine_lines(report)))
    try:
        report["check"] = check(settings)
    except (AroError, MemoryError) as error:
        report["error"] = str(error)
        raise
    finally:
        if as_json:
            result_json(report)
    if not as_json:
        result("\n".join(_check_lines(report["check"])))


def _installed() -> dict[str, str]:
    versions = {}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _machine_lines(report: dict[str, Any]) -> list[str]:
    memory, cache = report["memory"], report["cache"]
    return [
        "Versions  " + ", ".join(f"{name} {version}" for name, version in report["versions"].items()),
        f"System    {report['system']}",
        *(f"Device    {_described(device)}" for device in report["devices"]),
        f"Cores     {report['cores']} usable",
        f"Memory    {_size(memory['total'])} usable, {_size(memory['available'])} free",
        f"Cache     {cache['folder']}: {_size(cache['used'])} used, {_size(cache['free'])} free",
    ]


def _described(device: "Device") -> str:
    if not device.driver:
        return device.name
    return f"{device.name}, {_size(device.memory or 0)}, capability {device.capability}, driver {device.driver}"


def _check_lines(check: "Check") -> list[str]:
    return [
        f"Mode      {check.mode} ({check.precision}) on {check.device}, checked in {check.seconds:.0f} s",
        *(f"          {reason}" for reason in check.reasons),
        f"Speed     {check.images_per_second:.1f} images a second: {check.model} at {check.imgsz} px, "
        f"batch {check.batch}, threads: {check.threads}",
    ]


def _size(count: int) -> str:
    return f"{count / 2**30:.1f} GiB"
