"""The device, thread count and precision that a training really uses."""

import ctypes
import os
import platform
from dataclasses import dataclass

import psutil
import torch

from aro_detector import compilation
from aro_detector.settings import Precision, TrainOptions

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    threads: int
    precision: Precision
    compiled: bool = False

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


def free_memory(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available


def start_runtime(threads: int | None = None, options: TrainOptions | None = None, images: float = 0) -> Runtime:
    """Configure torch, for this whole process, to compute repeatably.

    `images` is how many an epoch has, times the number of like trainings that this device will run.
    """
    device, options = best_device(), options or TrainOptions()
    threads = threads or torch.get_num_threads()
    torch.set_num_threads(threads)
    torch.backends.cudnn.deterministic = True
    torch.backends.cudnn.benchmark = False  # It picks kernels by timing, so results would vary.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if device.type == "cpu":
        _keep_freed_memory()
    compilation.keep_compiled_code_on_the_node()
    precision = _fastest_precision(device) if options.precision == "auto" else options.precision
    compiled = options.compile
    if compiled is None:
        compiled = compilation.repays(
            device, options.architecture.size, images * options.epochs * options.imgsz**2
        )
    return Runtime(device, threads, precision, compiled)


def _keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel, and faulting them in again takes a fifth of a step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_max = -1, -2, -4
        # A pad of one whole heap also keeps the heaps of threads other than the first.
        for option, value in {trim_threshold: 2**31 - 1, top_pad: 64 << 20, mmap_max: 0}.items():
            ctypes.CDLL(None).mallopt(option, value)


def _fastest_precision(device: torch.device) -> Precision:
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    capabilities = torch.cpu.get_capabilities()
    return "bf16" if capabilities.get("avx512_bf16") or capabilities.get("amx_bf16") else "fp32"
