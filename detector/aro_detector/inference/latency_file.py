"""The file in which `aro doctor --latency` carries one machine's times to another."""

import shlex
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta

from aro_datasets.errors import AroError, refuse_newer
from aro_datasets.storage.outputs import write_named_file
from aro_datasets.text import read_yaml, to_yaml
from aro_detector.data import MAX_STRIDE
from aro_detector.families.architecture import Architecture

_MARK, _VERSION = "aro_latency", 1

_Size = Annotated[int, Meta(ge=64, le=4096, multiple_of=MAX_STRIDE)]
_Times = Annotated[dict[_Size, Annotated[float, Meta(ge=1e-6, le=1e9)]], Meta(min_length=1)]


class Latencies(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    machine: str
    classes: Annotated[int, Meta(ge=1)]
    ms: dict[str, _Times]
    """By a network's flags, and then by image size."""

    @classmethod
    def read(cls, file: Path) -> "Latencies":
        document = read_yaml(file)
        refusal = f"{file} is not a file that `aro doctor --latency` wrote"
        try:
            refuse_newer(msgspec.convert(document.pop(_MARK), int, strict=False), _VERSION, str(file))
            return msgspec.convert(document, cls, strict=False)
        except KeyError:
            raise AroError(f"{refusal}: it has no `{_MARK}`.") from None
        except msgspec.ValidationError as error:
            raise AroError(f"{refusal}: {error}.") from error

    def write(self, file: Path) -> None:
        write_named_file(file, to_yaml({_MARK: _VERSION, **msgspec.structs.asdict(self)}, compact=True).encode())

    def of(self, architecture: Architecture, classes: int, file: Path) -> dict[int, float]:
        """A network's times, which must not be for fewer classes. `file` is named in the error."""
        flags = architecture.flags
        if flags in self.ms and classes <= self.classes:
            return self.ms[flags]
        lacking = f" with {classes} classes" if flags in self.ms else ""
        raise AroError(
            f"{file} has no times for `{flags}`{lacking}. On the target, run: "
            f"aro doctor --latency {shlex.quote(file.name)} --classes {max(classes, self.classes)} {flags}"
        )
