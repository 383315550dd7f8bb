"""Which network to build: a model, less some of its parts, on its own backbone or a pretrained one."""

import re

import msgspec

from aro_datasets.errors import AroError, refuse_unknown
from aro_detector.families import FAMILIES
from aro_detector.families.family import FROZEN as FROZEN
from aro_detector.families.family import PRETRAINED as PRETRAINED
from aro_detector.families.family import Family
from aro_detector.families.pretrained.names import names_a_network

_ULTRALYTICS_NAME = re.compile(
    r"(?!yolov5-(lite.*|.)?$)(yolo[-_]?(v?\d|e|nas|world)|rt-?detr).*|.*\.(pt|ya?ml)", re.I
)


def model_names() -> tuple[str, ...]:
    return tuple(name for family in FAMILIES for name in family.model_names)


def _refuse_ultralytics(model: str, known: list[str]) -> None:
    if _ULTRALYTICS_NAME.fullmatch(model):
        file = model if model.lower().endswith((".pt", ".yaml", ".yml")) else f"{model.lower()}.pt"
        advice = f"For an Ultralytics model, run `aro search --trainer ultralytics --model {file}`."
        if re.fullmatch("yolov5[nsml]", model.lower()):  # It may as well be ours, less the hyphen.
            refuse_unknown([model], known, "model", advice)
        raise AroError(f"Unknown model {model!r}. {advice} A weights file of aro's own goes in --weights.")


class Origin(msgspec.Struct, frozen=True):
    """What a download tells of a pretrained network. With it, the network can be built without the hub."""

    revision: str
    """The hub's commit, or a digest of a folder's weights."""
    config: str = "{}"
    """JSON: its layers, and how its input is normalised."""


class Architecture(msgspec.Struct, frozen=True):
    """The settings that decide a network's layers. It refuses names that no family knows."""

    model: str
    without: tuple[str, ...] = ()
    backbone: str | None = None
    frozen: bool = False
    """Whether training leaves the pretrained backbone as it is."""
    origin: Origin | None = None
    """Known once the pretrained network has been read. Weights files keep it."""

    def __post_init__(self) -> None:
        if not any(family.has_model(self.model) for family in FAMILIES):
            _refuse_ultralytics(self.model, known := list(model_names()))
            refuse_unknown([self.model], known, "model")
        without = tuple(sorted({part.lower() for part in self.without}))
        if without and not self.family.parts(self.model):
            raise AroError(f"{self.model} has no parts to switch off. Leave out --without.")
        refuse_unknown(without, self.family.parts(self.model), f"{self.model} part")
        msgspec.structs.force_setattr(self, "without", without)
        if self.backbone is not None and self.family.is_pretrained:
            raise AroError(f"{self.model} comes with its own backbone. Leave out --backbone.")
        if self.backbone is not None and not names_a_network(self.backbone):
            raise AroError(f"backbone must be timm/NAME, hf/OWNER/NAME, a folder or none, not {self.backbone!r}.")

    @property
    def family(self) -> Family:
        return next(family for family in FAMILIES if family.has_model(self.model))

    @property
    def parts(self) -> frozenset[str]:
        """The parts that are switched on."""
        parts = frozenset(self.family.parts(self.model)).difference(self.without)
        if self.backbone or self.family.is_pretrained:
            return parts | {FROZEN if self.frozen else PRETRAINED}
        return parts

    @property
    def checked(self) -> "Architecture":
        """The network on which the self-check tries a device for this one."""
        return Architecture(other) if (other := self.family.checked_as) else self

    def fits(self, other: "Architecture", pretrained_only: bool) -> bool:
        """Whether weights of this network, or only of its pretrained part, can start the other."""
        same_model = (self.model, self.without) == (other.model, other.without)
        return self.backbone == other.backbone and (same_model or (pretrained_only and bool(self.backbone)))

    @property
    def flags(self) -> str:
        words = [f"--model {self.model}", *(f"--without {part}" for part in self.without)]
        return " ".join(words + [f"--backbone {self.backbone or 'none'}"] * (not self.family.is_pretrained))
