"""The results folder. Each fact is on disk as soon as it is known."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

RESULTS, SUMMARY, LOG = "results.jsonl", "summary.txt", "log.txt"
PASSED, OUT_OF_TIME = "passed", "out of time"


def record(out: Path, part: str, /, **facts: Any) -> None:
    """Any process may call this. A later fact replaces an earlier one of its name."""
    with (out / RESULTS).open("ab", buffering=0) as file:
        file.write(json.dumps({"part": part, **facts}).encode() + b"\n")


def recorded(out: Path) -> dict[str, dict[str, Any]]:
    """The facts of each part."""
    parts: dict[str, dict[str, Any]] = defaultdict(dict)
    for line in (out / RESULTS).read_text().split("\n")[:-1]:  # The last may be unfinished.
        facts = json.loads(line)
        parts[facts.pop("part")] |= facts
    return parts


def summary(out: Path) -> str:
    lines = []
    for part, facts in recorded(out).items():
        status, seconds = facts.pop("status", ""), facts.pop("seconds", None)
        lines.append(f"{part}: {status}" + ("" if seconds is None else f" ({seconds:.0f} s)"))
        lines += [f"    {name}: {value}" for name, value in facts.items()]
    return "".join(f"{line}\n" for line in lines)
