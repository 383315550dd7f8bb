"""How many trials run at once, and what each asks Ray for."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

MOST_PER_GPU = 32
"""Torch has no more streams than this."""

_CORES_PER_CPU_TRIAL = 4


@dataclass(frozen=True)
class Share:
    """How many trials run at once, and the resources of each."""

    slots: int
    cpus: float
    per_gpu: int = 0
    """How many trials share a GPU. Zero without GPUs."""

    @property
    def threads(self) -> int:
        return max(1, int(self.cpus))

    @property
    def devices(self) -> int:
        return math.ceil(self.slots / (self.per_gpu or 1))

    def fitting(self, nodes: Sequence[Mapping[str, float]]) -> int:
        """How many such trials the nodes hold."""
        request = {name: amount for name, amount in self.request().items() if amount}
        fits = (min((node.get(name, 0) / amount for name, amount in request.items()), default=0) for node in nodes)
        return sum(int(each + 1e-9) for each in fits)

    def request(self, places: int = 1) -> dict[str, float]:
        """The resources to ask Ray for, for a trial that takes that many of its GPU's places."""
        return {"CPU": self.cpus, "GPU": self.per_gpu and _amount(places / self.per_gpu)}


def divide(nodes: Sequence[Mapping[str, float]], slots: int | None) -> Share:
    """Divides the nodes among trials. Each gets a GPU if there are any, or a part of one if `slots` needs that."""
    nodes = [node for node in nodes if node.get("CPU")]
    if gpu_nodes := [node for node in nodes if node.get("GPU")]:
        gpus = int(sum(node["GPU"] for node in gpu_nodes))
        slots = min(slots or gpus, gpus * MOST_PER_GPU)
        per_gpu = math.ceil(slots / gpus)
        cpus = min(node["CPU"] / node["GPU"] for node in gpu_nodes) / per_gpu
        return Share(slots, _amount(cpus), per_gpu)
    slots = slots or sum(max(1, int(node["CPU"]) // _CORES_PER_CPU_TRIAL) for node in nodes)
    # The most cores for each trial with which all slots fit. No trial spans two nodes.
    for cores in range(int(max(node["CPU"] for node in nodes)), 0, -1):
        if sum(node["CPU"] // cores for node in nodes) >= slots:
            return Share(slots, cores)
    return Share(slots, _amount(1 / math.ceil(slots / sum(node["CPU"] for node in nodes))))


def _amount(share: float) -> float:
    """Rounds down to what Ray takes: whole numbers, or fractions below one to four decimals."""
    return math.floor(share) if share >= 1 else math.floor(share * 1e4) / 1e4
