"""Stands in for the self-check's program: a device on which each named mode crashes, hangs or miscounts."""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np

from aro_detector.training.self_check.agreement import TOLERANCES
from aro_detector.training.self_check.process import serve

log, faults = Path(sys.argv[1]), json.loads(sys.argv[2])
spoiled = False


def run(probe):
    global spoiled
    name = "reference" if probe.device == "cpu" else "packed" if probe.packed else probe.mode.name
    with log.open("a") as file:
        file.write(f"{os.getpid()} {name}\n")
    print("Libraries print, too.")
    assert not spoiled, "A CUDA error is sticky."
    fault = faults.get(name)
    if fault == "crash once":
        fault = "crash" if log.read_text().count(name) == 1 else None
    spoiled = fault not in (None, "slightly wrong", "unrepeatable")
    if fault == "crash":
        print("misaligned address", file=sys.stderr, flush=True)
        os._exit(139)
    if fault == "error":
        raise RuntimeError("operation not permitted when stream is capturing\nMore advice.")
    if fault == "full":
        raise MemoryError
    if fault == "hang":
        time.sleep(3600)
    figures = {name: np.ones(4) * (1 if probe.mode.precision == "fp32" else 1.005) for name in TOLERANCES}
    figures["loss"] *= {"wrong": 1.2, "slightly wrong": 1.01, "nan": np.nan}.get(fault, 1)
    if fault == "unrepeatable":
        figures["gradient"] *= 1 + len(log.read_text().splitlines()) / 100
    return figures


serve(run)
