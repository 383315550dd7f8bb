"""What `Origin.config` holds: all that is needed to build a pretrained network again."""

from typing import Annotated, Any, Literal

import msgspec

from aro_datasets.errors import AroError
from aro_detector.families.architecture import Origin

_Deviation = Annotated[float, msgspec.Meta(ge=1e-6)]


class Description(msgspec.Struct, frozen=True):
    """A network's layers in its library's terms, and how RGB on 0..1 is normalised for it."""

    library: Literal["timm", "transformers"]
    config: dict[str, Any]
    """Untrusted, whether it comes from a download or a weights file."""
    mean: tuple[float, float, float]
    deviation: tuple[_Deviation, _Deviation, _Deviation]

    def origin(self, revision: str) -> Origin:
        return Origin(revision, msgspec.json.encode(self, order="sorted").decode())

    @staticmethod
    def of(origin: Origin | None, name: str) -> "Description":
        try:
            return msgspec.json.decode(origin.config if origin else "{}", type=Description)
        except msgspec.DecodeError as error:
            raise AroError(f"The weights do not fit {name}: they do not describe its layers.") from error
