"""Writes times and scores as text, alike in logs, on the terminal and in reports."""

from datetime import timedelta


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def milliseconds(ms: float) -> str:
    return f"{ms:.{int(ms < 100)}f} ms"


def scores(fitness: float, map50: float | None, map50_95: float | None) -> str:
    text = f"fitness {fitness:.4f}" if abs(fitness) < 1e9 else f"fitness {fitness:.4g}"
    if map50 is None or map50_95 is None:
        return text
    return f"{text} (mAP50 {map50:.4f}, mAP50-95 {map50_95:.4f})"
