"""Text and YAML files."""

import io
import unicodedata
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import YAMLError
from ruamel.yaml.representer import SafeRepresenter

from aro_datasets.errors import AroError

MAX_YAML_BYTES, MAX_LABEL_BYTES, MAX_LIST_BYTES = 1 << 20, 16 << 20, 1 << 30
MAX_NESTING = 64


def read_within(path: Path, limit: int, kind: str) -> bytes:
    """Reads a regular file of at most `limit` bytes. `kind` names such files in the error."""
    if not path.is_file() and path.exists():
        raise AroError(f"{path}: not a regular file.")
    if path.stat().st_size > limit:
        raise AroError(f"{path}: larger than the {limit >> 20} MiB limit for {kind}.")
    return path.read_bytes()


def read_lines(path: Path, limit: int = MAX_LABEL_BYTES) -> list[tuple[int, str]]:
    """Reads the lines that are not blank, stripped, with their numbers."""
    try:
        lines = read_within(path, limit, "such a file").decode("utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise AroError(f"{path}: not UTF-8 text. Save it as UTF-8.") from error
    return [(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip()]


def read_start(path: Path) -> str:
    """Reads enough of a file to tell its format, whatever its encoding. Nothing, if it is no regular file."""
    if not path.is_file():
        return ""
    with path.open("rb") as file:
        return file.read(1 << 16).replace(b"\0", b"").decode("ascii", "ignore")


def read_yaml(path: Path, *, as_strings: bool = False) -> dict[Any, Any]:
    """Reads a YAML 1.2 mapping, in which `1e-5` is a number and `no` is a word. No tag runs code."""
    if path.stat().st_size > MAX_YAML_BYTES:
        raise AroError(f"{path}: larger than the {MAX_YAML_BYTES >> 20} MiB limit for a YAML file.")
    yaml = YAML(typ="base" if as_strings else "safe", pure=True)
    yaml.max_depth = MAX_NESTING
    try:
        with path.open("rb") as file:
            document = yaml.load(file)
    except MaxDepthExceededError as error:
        raise AroError(f"{path}: nested deeper than the limit of {MAX_NESTING} levels.") from error
    except (YAMLError, RecursionError) as error:
        raise AroError(f"{path}: not valid YAML: {error}") from error
    if not isinstance(document, dict | None):
        raise AroError(f"{path}: expected lines of the form `key: value`.")
    return document or {}


class _Representer(SafeRepresenter):
    def represent_float(self, data: float) -> Any:
        # YAML 1.1 readers such as PyYAML take `1e-05` for a string.
        text = repr(data) if "." in repr(data) else repr(data).replace("e", ".0e")
        return self.represent_scalar("tag:yaml.org,2002:float", text)


_Representer.add_representer(float, _Representer.represent_float)


def to_yaml(document: dict[str, Any], compact: bool = False) -> str:
    """Formats a mapping as YAML. With `compact`, the innermost lists and mappings take one line each."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Representer = _Representer
    yaml.default_flow_style = None if compact else False
    yaml.width = 4096
    yaml.representer.sort_base_mapping_type_on_output = False
    text = io.StringIO()
    yaml.dump(document, text)
    return text.getvalue()


def folded(name: str) -> str:
    """Returns a key that ignores letter case, and whether an accent is stored apart from its letter (macOS)."""
    return unicodedata.normalize("NFC", name).lower()


def as_unicode(name: str) -> str:
    """Replaces the bytes of a file's name that are no text."""
    return name.encode(errors="replace").decode()
