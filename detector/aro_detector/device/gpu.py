"""Whether torch can use this machine's GPU, and what to install if it cannot."""

import warnings
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import pynvml
import torch

from aro_datasets.errors import UnusableGpuError
from aro_datasets.host.machine import visible_gpus
from aro_detector.device.memory import as_memory_error

_WHEELS = {"cu130": (580, (7, 5), (99, 0)), "cu126": (525, (5, 0), (9, 0))}
"""The oldest driver, and the oldest and newest compute capability, that each of torch's wheels runs on."""
_NO_DRIVER = (
    "No NVIDIA driver answers. Install one, or in a container put its folder, such as /usr/local/nvidia/lib64, "
    "on LD_LIBRARY_PATH."
)


class Gpu(NamedTuple):
    name: str
    capability: tuple[int, int]
    memory: int
    driver: str


@cache
def installed_gpus() -> list[Gpu]:
    """The GPUs that NVIDIA's driver knows, whether or not torch can use them."""
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        driver = pynvml.nvmlSystemGetDriverVersion()
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return [_described(handle, driver) for handle in handles]
    return []


def _described(handle: object, driver: str) -> Gpu:
    memory = 0
    with suppress(pynvml.NVMLError):  # MIG slices and unified memory give no figure.
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle).total
    return Gpu(pynvml.nvmlDeviceGetName(handle), pynvml.nvmlDeviceGetCudaComputeCapability(handle), memory, driver)


def has_visible_gpu() -> bool:
    """Whether the user can expect a GPU to be used."""
    return torch.cuda.is_available() or (visible_gpus() != [] and bool(installed_gpus()))


def unusable(problem: str) -> UnusableGpuError:
    """The error for a problem with the visible GPU. It says which that is, and how to avoid it."""
    which = f"This is GPU {visible[0]}. " if (visible := visible_gpus()) else ""
    return UnusableGpuError(f"{problem}\n{which}CUDA_VISIBLE_DEVICES chooses other GPUs, or with -1 the CPU.")


@cache
def require_gpu(kernel: bool = True) -> None:
    """Start CUDA and run one kernel. Raises UnusableGpuError with the cause and the remedy if that fails.

    A GPU that is only full raises MemoryError.
    """
    try:
        with as_memory_error(), warnings.catch_warnings(action="ignore"):  # Torch would give advice, at length.
            torch.cuda.init()
            if kernel:
                torch.ones(2, device="cuda").sum().item()
    except (AssertionError, RuntimeError) as error:  # A CPU build asserts.
        cause = str(error).strip().partition("\n")[0][:200].rstrip(". ")
        raise unusable(
            f"torch {torch.__version__} cannot use the GPU: {cause}. {_remedy(installed_gpus())}"
        ) from error


def _remedy(gpus: list[Gpu]) -> str:
    if not gpus:
        return _NO_DRIVER + ("" if torch.version.cuda else f" Then install a CUDA wheel: {_install('cu130')}")
    found = f"It is {' and '.join(sorted({gpu.name for gpu in gpus}))}, with driver {gpus[0].driver}."
    suiting = {
        wheel: driver
        for wheel, (driver, oldest, newest) in _WHEELS.items()
        if all(oldest <= gpu.capability <= newest for gpu in gpus)
    }
    if not suiting:
        return f"{found} No wheel of this torch has kernels for it."
    runnable = [wheel for wheel, driver in suiting.items() if int(gpus[0].driver.partition(".")[0]) >= driver]
    if not runnable:
        wheel = min(suiting, key=suiting.__getitem__)
        return f"{found} Install driver {suiting[wheel]} or later, and this wheel: {_install(wheel)}"
    own = f"cu{(torch.version.cuda or '').replace('.', '')}"
    if ("cu130" if own.startswith("cu13") else own) in runnable:  # CUDA 13's wheels all need the same.
        return f"{found} This torch suits both, so check with nvidia-smi that the GPU is free and sound."
    return f"{found} Install the wheel that suits them: {_install(runnable[0])}"


def _install(wheel: str) -> str:
    release = torch.__version__.partition("+")[0]
    return f"pip install --force-reinstall torch=={release} --index-url https://download.pytorch.org/whl/{wheel}"
