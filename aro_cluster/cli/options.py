"""Flags that several commands share, and flags made from the fields of a settings type."""

from collections.abc import Callable, Container, Mapping
from pathlib import Path
from typing import Any, get_args

import click
import msgspec

from aro_detector.config.hyperparameters import HYPERPARAMETERS
from aro_detector.config.settings import TrainOptions

type Command = Callable[..., Any]

EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
EXISTING_PATH = click.Path(exists=True, path_type=Path)
OUTPUT_FILE = click.Path(dir_okay=False, path_type=Path)
OUTPUT_FOLDER = click.Path(file_okay=False, path_type=Path)

data_option = click.option(
    "--data", required=True, metavar="SRC", help="A dataset's folder, data.yaml or COCO file, or shards."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
run_argument = click.argument("location", metavar="RUN")


def flags_of(*kinds: type[msgspec.Struct], without: Container[str] = ()) -> Callable[[Command], Command]:
    """A flag for each described field, and --batch. Each defaults to None, so a file's value shows through."""
    batch = next(each for each in HYPERPARAMETERS if each.name == "batch")
    fields = [field for kind in kinds for field in msgspec.structs.fields(kind) if field.name not in without]
    flags = [_flag(field) for field in fields if hasattr(field.type, "__metadata__")]
    flags.append(click.option("--batch", type=int, help=f"{batch.meaning}.  [default: {batch.default}]"))

    def decorate(command: Command) -> Command:
        for flag in reversed(flags):
            command = flag(command)
        return command

    return decorate


def splitting_flags(command: Command) -> Command:
    """--group and --resplit, for a command that has no other settings."""
    for field in msgspec.structs.fields(TrainOptions):
        if field.name in ("group", "resplit"):
            command = _flag(field)(command)
    return command


def given(flags: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value not in (None, ())}


def _flag(field: msgspec.structs.FieldInfo) -> Callable[[Command], Command]:
    annotation, meta = get_args(field.type)
    flag, described = field.encode_name.replace("_", "-"), msgspec.inspect.type_info(annotation)
    if isinstance(described, msgspec.inspect.UnionType):
        described = described.types[0]
    if isinstance(described, msgspec.inspect.BoolType):
        return click.option(f"--{flag}/--no-{flag}", default=None, help=meta.description)
    if isinstance(described, msgspec.inspect.VarTupleType):
        return click.option(f"--{flag}", multiple=True, help=meta.description)
    kind: Any = {msgspec.inspect.IntType: int, msgspec.inspect.FloatType: float}.get(type(described), str)
    if isinstance(described, msgspec.inspect.LiteralType):
        kind = click.Choice(described.values, case_sensitive=False)
    default = "" if field.default is None else f"  [default: {field.default}]"
    return click.option(f"--{flag}", type=kind, help=meta.description + default)
