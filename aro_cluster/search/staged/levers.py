"""The networks, image sizes and lengths among which a staged search chooses. A run's first record holds them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

NETWORK_KEYS = ("model", "backbone")
LEVERS = (*NETWORK_KEYS, "imgsz", "epochs")

_SHORTEST = 0.3


class Regime(NamedTuple):
    """How a training is sized: the index of its network, its image size and its length."""

    network: int
    imgsz: int
    epochs: int


class Shortfall(msgspec.Struct, frozen=True):
    """What the logarithm of the fitness loses: in all, through small objects, and through a short training."""

    level: float
    size: float
    length: float


class Work(msgspec.Struct, frozen=True):
    """The compute for one training image, in any unit that the networks share."""

    fixed: float
    trained: float
    frozen: float
    """The last two are for a million pixels."""


class Network(msgspec.Struct, frozen=True):
    """A model on a backbone, at the sizes that the limits allow."""

    model: str
    backbone: str
    name: str
    gflops: dict[int, float]
    ms: dict[int, float]
    """Both by image size."""
    work: Work
    shortfall: Shortfall
    """As expected before any trial."""
    weights: str | None = None
    """The key of the run's copy of its start."""
    revision: str | None = None


class Levers(msgspec.Struct, frozen=True):
    """The choices. The bounds hold for the result, while cheap trials may be smaller and shorter."""

    networks: list[Network]
    sizes: list[int]
    epochs: tuple[int, int]
    """The least and the most."""
    defaults: Regime
    """What `aro train` takes, or the nearest to it within the limits."""
    defaults_are_limited: bool
    unit_size: float
    unit_length: float
    """The image size and the epochs at which a `Shortfall` counts once, on this dataset."""
    powers: tuple[float, float, float]
    """With which it falls beyond them. See `loss_terms`."""
    limit: str
    machine: str
    """Where the latencies were measured."""
    hyperparameters: dict[str, Any]
    """A value of each that any of the networks has."""

    @property
    def shortest_trial(self) -> int:
        """The fewest epochs that can be timed, and whose score says something."""
        return min(max(round(_SHORTEST * self.unit_length), 2), 5, self.epochs[1])

    def regime_of(self, values: Mapping[str, Any]) -> Regime:
        pairs = [(each.model, each.backbone) for each in self.networks]
        return Regime(pairs.index((values["model"], values["backbone"])), values["imgsz"], values["epochs"])

    def values_of(self, regime: Regime) -> dict[str, Any]:
        network = self.networks[regime.network]
        return dict(zip(LEVERS, (network.model, network.backbone, *regime[1:]), strict=True))

    def may_be_result(self, regime: Regime) -> bool:
        return regime.imgsz in self.sizes and self.epochs[0] <= regime.epochs <= self.epochs[1]

    def described(self, regime: Regime) -> str:
        epochs = f"{regime.epochs} epoch{'s' * (regime.epochs != 1)}"
        return f"{self.networks[regime.network].name}, {epochs} at {regime.imgsz} px"
