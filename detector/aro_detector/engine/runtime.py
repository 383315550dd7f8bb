"""The device, thread count, precision and mode that a training really uses."""

import ctypes
import logging
import os
import platform
from dataclasses import dataclass, field

import torch

from aro_datasets.errors import UnusableGpuError
from aro_datasets.host.machine import cores
from aro_detector.config.modes import Mode
from aro_detector.config.settings import Precision, TrainOptions
from aro_detector.device import compilation
from aro_detector.device.gpu import has_visible_gpu, require_gpu

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Runtime:
    """Where and how a training computes."""

    device: torch.device
    threads: int = field(compare=False)
    """Not compared, because an engine serves any number."""
    precision: Precision
    compiled: bool = False
    graphs: bool = False
    packs: bool = True
    """Whether the epochs of several trainings may overlap on the device."""
    reasons: tuple[str, ...] = field(default=(), compare=False)

    @property
    def mode(self) -> str:
        return Mode(self.precision, self.graphs, self.compiled).name

    @property
    def validates_in_fp16(self) -> bool:
        """Whether validation runs in fp16.

        bf16 has too few digits for box coordinates, and a CPU gains nothing.
        """
        return self.device.type == "cuda" and self.precision != "fp32"

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.precision]

    def autocast(self) -> torch.autocast:
        enabled = self.precision != "fp32"
        kind = "cuda" if self.device.type == "cuda" else "cpu"
        # The cast cache would hold stale weights in a captured graph.
        return torch.autocast(kind, self.dtype if enabled else None, enabled, cache_enabled=False)

    @property
    def device_name(self) -> str:
        return device_name(self.device)


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)} (cuda)"
    return f"{torch.cpu.get_capabilities().get('cpu_name', 'Unknown')} (cpu)"


def training_device(needs_gpu: bool = False) -> torch.device:
    """Choose the device to train on. It raises rather than take the CPU beside a GPU that torch cannot use."""
    if not (needs_gpu or has_visible_gpu()):
        return torch.device("cpu")
    require_gpu(kernel=False)  # After a kernel, a GPU in exclusive mode would refuse the self-check's process.
    return torch.device("cuda")


def inference_device() -> torch.device:
    """Choose a device and configure torch for it. The CPU stands in for an unusable GPU, with the same boxes."""
    device = torch.device("cpu")
    if has_visible_gpu():
        try:
            require_gpu()
            device = torch.device("cuda")
        except UnusableGpuError as error:
            logging.getLogger(__name__).warning("Using the CPU. %s", error)
    configure_torch(device)
    return device


def wished_mode(device: torch.device, options: TrainOptions, images: float = 0) -> Mode:
    """The fastest mode that the options and the model's family allow."""
    precision = _fastest_precision(device) if options.precision == "auto" else options.precision
    family = options.architecture.family
    if not (options.graphs and family.capturable):
        return Mode(precision)
    compiled = options.compile
    if compiled is None:
        pixels = images * options.epochs * options.imgsz**2
        compiled = compilation.repays(device, family.relative_cost(options.model), pixels)
    return Mode(precision, device.type == "cuda", compiled)


def configure_torch(device: torch.device, threads: int | None = None) -> int:
    """Make this whole process compute repeatably. Returns the number of threads."""
    threads = threads or min(torch.get_num_threads(), cores())
    torch.set_num_threads(threads)
    torch.backends.cudnn.deterministic = True
    torch.backends.cudnn.benchmark = False  # It picks kernels by timing, so results would vary.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if device.type == "cpu":
        _keep_freed_memory()
    compilation.keep_compiled_code_on_the_node()
    return threads


def _keep_freed_memory() -> None:
    """Stop glibc from giving large blocks back to the kernel. Faulting them in again takes a fifth of a step."""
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
