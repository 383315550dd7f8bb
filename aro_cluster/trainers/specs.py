"""Reads and writes a spec in its flat form, where the trainers' options stand beside the search's."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from aro_cluster.run.spec import LARGEST_BUDGET, SEARCH_KEYS, RunSpec, keyed, seconds_in
from aro_cluster.search.staged.levers import LEVERS
from aro_cluster.trainers import RunTrainer
from aro_cluster.trainers.function import FunctionTrainer
from aro_cluster.trainers.kinds import KINDS, NAMED, kind_named, trainer_kind
from aro_cluster.trainers.staged.choices import opened
from aro_datasets.errors import AroError, refuse_unknown
from aro_detector.config.settings_file import convert, read_settings_file

_LIMITS = ("max_latency", "max_gflops", "latency_file")


def _flat_type() -> Any:
    """A struct with every key that a spec may have. Of two fields with one name, the first counts."""
    fields: dict[str, Any] = {}
    for kind in [each.options_type for each in KINDS] + [RunSpec]:
        for each in msgspec.structs.fields(kind):
            default = {"default": each.default, "default_factory": each.default_factory}
            fields.setdefault(each.name, (each.name, each.type, msgspec.field(**default, name=each.encode_name)))
    del fields["options"]
    return msgspec.defstruct("FlatSpec", fields.values(), kw_only=True)


_FlatSpec = _flat_type()


def load_spec(file: Path | None, flags: Mapping[str, Any], former: bool = False, staged: bool = False) -> RunSpec:
    """The checked spec of a file and of flags, which override the file.

    With `former`, what they leave out has the defaults from before recipes. With `staged`, the network, size
    and length that they leave out are searched.
    """
    name = _trainer_name(flags.get("trainer") or read_settings_file(file).get("trainer", "aro"))
    kind = kind_named(name)
    # A user's own names keep their letter case.
    written = read_settings_file(file, verbatim="space" if kind is FunctionTrainer else None)
    written = kind.merged(written, file, flags, former) | {"trainer": name}
    space = written.get("space", {})
    if name == "aro" and isinstance(space, dict):
        said = written if staged and str(written.get("strategy")).lower() != "aro-paper" else LEVERS
        written["space"] = opened(space, said, flags)
    if name != "aro" and (limit := next((key for key in _LIMITS if written.get(key)), None)):
        raise AroError(f"`{limit}` is for aro's own detectors.")
    for key in _keys_of_others(kind):
        if written.pop(key, None) not in (None, [], "auto", getattr(_FlatSpec(), key)):
            raise AroError(f"`{key}` is for aro's own detectors. Give another trainer's weights as --model.")
    if "time" in written:
        seconds_in(written["time"])
        written.setdefault("budget", LARGEST_BUDGET)
    seconds_in(written.get("hang_time", "1m"), "hang_time")
    flat = keyed(convert(_FlatSpec, written, "space"))
    checked = kind.settings(RunSpec.from_flat(flat))
    return RunSpec.from_flat(flat | keyed(checked))


def stored_form(spec: RunSpec) -> dict[str, Any]:
    """The spec as the journal holds it: every key, with the default for any that an older release lacked."""
    return msgspec.to_builtins(msgspec.convert(spec.flat(), _FlatSpec))


def written_form(spec: RunSpec) -> dict[str, Any]:
    """The spec as a file would give it, without other trainers' options."""
    others = _keys_of_others(trainer_kind(spec))
    return {key: value for key, value in stored_form(spec).items() if key not in others}


def _keys_of_others(kind: type[RunTrainer]) -> list[str]:
    own = (*SEARCH_KEYS, *kind.options_type.__struct_encode_fields__)
    return [key for key in _FlatSpec.__struct_encode_fields__ if key not in own]


def _trainer_name(name: object) -> str:
    if isinstance(name, str) and re.fullmatch(r"[\w-]+(\.\w+)*:\w+", name):
        return name
    refuse_unknown([str(name).lower()], NAMED, "trainer", "Or MODULE:FUNCTION, as in train:main.")
    return str(name).lower()
