"""The device, thread count and precision that a training really uses."""

import os
from dataclasses import dataclass

import torch

from aro_detector.settings import Precision

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    threads: int
    precision: Precision

    def autocast(self) -> torch.autocast:
        enabled = self.precision != "fp32"
        kind = "cuda" if self.device.type == "cuda" else "cpu"
        # The cast cache would hold stale weights in a captured graph.
        return torch.autocast(kind, _DTYPES[self.precision] if enabled else None, enabled, cache_enabled=False)

    @property
    def device_name(self) -> str:
        return device_name(self.device)


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)} (cuda)"
    return f"{torch.cpu.get_capabilities().get('cpu_name', 'Unknown')} (cpu)"


def start_runtime(threads: int | None = None, precision: Precision = "auto") -> Runtime:
    """Configure torch, for this whole process, to compute repeatably."""
    device = best_device()
    threads = threads or torch.get_num_threads()
    torch.set_num_threads(threads)
    torch.backends.cudnn.deterministic = True
    torch.backends.cudnn.benchmark = False  # It picks kernels by timing, so results would vary.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    return Runtime(device, threads, _fastest_precision(device) if precision == "auto" else precision)


def _fastest_precision(device: torch.device) -> Precision:
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    capabilities = torch.cpu.get_capabilities()
    return "bf16" if capabilities.get("avx512_bf16") or capabilities.get("amx_bf16") else "fp32"
