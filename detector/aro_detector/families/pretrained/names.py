"""How a pretrained network is named: hf/OWNER/NAME, timm/NAME, or a folder. This module does not import torch."""

import re
from pathlib import Path, PurePath
from typing import NamedTuple

from aro_datasets.errors import AroError

PLAIN_NAME = r"\w[\w.-]*"
"""One part of a name. The libraries take other forms as an address to fetch from."""
_FORMS = {"hf": f"{PLAIN_NAME}/{PLAIN_NAME}", "timm": PLAIN_NAME}


class HubName(NamedTuple):
    prefix: str
    name: str
    revision: str | None


def hub_name(text: str) -> HubName | None:
    """The parts of a name that begins with hf/ or timm/."""
    prefix, slash, rest = text.partition("/")
    if not slash or prefix not in _FORMS:
        return None
    found = re.fullmatch(rf"({_FORMS[prefix]})(?:@({PLAIN_NAME}(?:/{PLAIN_NAME})*))?", rest, re.ASCII)
    if not found:
        raise AroError(
            f"{text!r} must be timm/NAME or hf/OWNER/NAME, such as hf/facebook/dinov2-small. @REVISION may follow."
        )
    return HubName(prefix, found[1], found[2])


def names_a_network(text: str) -> bool:
    """Whether it is a hub's name or a path. It does not look at the disk, since workers lack the folder."""
    is_address = re.match(r"[\w+.-]{2,}:", text)
    return bool(hub_name(text) or (re.search(r"[/\\]", text) and not is_address))


def spelled(text: str, own_names: tuple[str, ...]) -> str:
    """The one spelling of a name as the user typed it. Only `own_names` and the hubs' prefixes ignore case."""
    prefix, slash, rest = text.partition("/")
    if text.lower() in own_names:
        return text.lower()
    if slash and prefix.lower() in _FORMS:
        return f"{prefix.lower()}/{rest}"
    if not (text and (names_a_network(text) or Path(text).is_dir())):
        return text
    path = PurePath(text)
    plain = path.is_absolute() or text.startswith(("~", "../"))
    return path.as_posix() if plain and "/" in path.as_posix() else f"./{path.as_posix()}"
