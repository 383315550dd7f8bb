"""Which network to build: a model, less some of its parts, on its own backbone or timm's. No torch here."""

import re

import msgspec

from aro_datasets.errors import AroError, refuse_unknown

_SIZES = {"wbi-yolosf": "nsml", "yolov5": "nsml", "msff-lite": "sg", "yolov5-lite": "sg"}
MODEL_NAMES = tuple(f"{family}-{size}" for family, sizes in _SIZES.items() for size in sizes)

_LOSS_PARTS = ("siou", "varifocal")
PARTS = {
    "wbi-yolosf": ("frelu", "sppcsp", "bifpn", "aux", "simam", "repconv", "dropblock", *_LOSS_PARTS),
    "yolov5": _LOSS_PARTS,
    "msff-lite": ("rep", "bfn", "gfpn", "csa", "atrous", "softpool", "focal", *_LOSS_PARTS),
    "yolov5-lite": _LOSS_PARTS,
}
"""What can be switched off in each family."""

PRETRAINED = "pretrained"
"""The part that a model on a timm backbone has besides."""

_ULTRALYTICS_NAME = re.compile(
    r"(?!yolov5-(lite.*|.)?$)(yolo[-_]?(v?\d|e|nas|world)|rt-?detr).*|.*\.(pt|ya?ml)", re.I
)


def _refuse_ultralytics(model: str) -> None:
    if _ULTRALYTICS_NAME.fullmatch(model):
        file = model if model.lower().endswith((".pt", ".yaml", ".yml")) else f"{model.lower()}.pt"
        advice = f"For an Ultralytics model, run `aro search --trainer ultralytics --model {file}`."
        if re.fullmatch("yolov5[nsml]", model.lower()):  # It may as well be ours, less the hyphen.
            refuse_unknown([model], MODEL_NAMES, "model", advice)
        raise AroError(f"Unknown model {model!r}. {advice} A weights file of aro's own goes in --weights.")


class Architecture(msgspec.Struct, frozen=True):
    model: str
    without: tuple[str, ...] = ()
    backbone: str | None = None

    def __post_init__(self) -> None:
        if self.model not in MODEL_NAMES:
            _refuse_ultralytics(self.model)
        refuse_unknown([self.model], MODEL_NAMES, "model")
        without = tuple(sorted({part.lower() for part in self.without}))
        refuse_unknown(without, PARTS[self.family], f"{self.model} part")
        msgspec.structs.force_setattr(self, "without", without)
        # A weights file names its backbone, and timm would take other forms as an address to fetch from.
        if self.backbone is not None and not re.fullmatch(r"timm/\w[\w.-]*", self.backbone):
            raise AroError(f"backbone must be timm/NAME, such as timm/resnet18.a1_in1k, not {self.backbone!r}.")

    @property
    def family(self) -> str:
        return self.model[:-2]

    @property
    def size(self) -> str:
        return self.model[-1]

    @property
    def parts(self) -> frozenset[str]:
        return frozenset(PARTS[self.family]).difference(self.without).union([PRETRAINED] if self.backbone else [])

    @property
    def flags(self) -> str:
        words = [f"--model {self.model}", *(f"--without {part}" for part in self.without)]
        return " ".join(words + [f"--backbone {self.backbone}"] * bool(self.backbone))
