"""Text and YAML files."""

import io
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.representer import SafeRepresenter

from aro_datasets.errors import AroError

MAX_YAML_BYTES = 1 << 20


def read_lines(path: Path) -> list[tuple[int, str]]:
    """The lines that are not blank, stripped, with their numbers."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise AroError(f"{path}: not UTF-8 text. Save it as UTF-8.") from error
    return [(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip()]


def read_yaml(path: Path, *, as_strings: bool = False) -> dict[Any, Any]:
    """A YAML 1.2 mapping, in which `1e-5` is a number and `no` is a word. No tag runs code."""
    if path.stat().st_size > MAX_YAML_BYTES:
        raise AroError(f"{path}: larger than the {MAX_YAML_BYTES >> 20} MiB limit for a YAML file.")
    try:
        with path.open("rb") as file:
            document = YAML(typ="base" if as_strings else "safe", pure=True).load(file)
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


def to_yaml(document: dict[str, Any]) -> str:
    yaml = YAML(typ="safe", pure=True)
    yaml.Representer = _Representer
    yaml.default_flow_style = False
    yaml.width = 4096
    yaml.representer.sort_base_mapping_type_on_output = False
    text = io.StringIO()
    yaml.dump(document, text)
    return text.getvalue()


def as_unicode(name: str) -> str:
    """A file's name may hold bytes that are no text."""
    return name.encode(errors="replace").decode()
