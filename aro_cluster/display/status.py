"""Where a run stands, in lines of text."""

import shlex
import textwrap

from aro_cluster.results.conclusion import figure
from aro_cluster.results.status import Score, Status
from aro_cluster.run.formatting import duration, milliseconds, scores
from aro_cluster.run.spec import is_budget

_LISTED = 8
_WIDTH = 110


def status_lines(status: Status) -> list[str]:
    lines = [f"Run       {status.run} ({status.state})", f"Model     {status.network_and_revision}"]
    lines += progress_lines(status)
    lines += [f"Problem   trial {each.trial} {each.status}: {each.cause}" for each in status.problems[-_LISTED:]]
    for label, text in {
        "Result": status.best and status.conclusion.summary,
        "Warning": status.conclusion.warning,
    }.items():
        lines += textwrap.wrap(text or "", _WIDTH, initial_indent=f"{label:10}", subsequent_indent=" " * 10)
    lines += [
        f"Test      {name}: {scores(each['fitness'], each.get('map50'), each.get('map50_95'))}"
        for name, each in status.conclusion.test.items()
    ]
    lines += [f"Limit     {status.limit}"] if status.limit else []
    for index, each in enumerate(each for each in status.trade_off if not each.beaten):
        what = f"{each.network} at {each.imgsz} px, after {each.epochs} epochs"
        lines.append(
            f"{'' if index else 'Trade-off':10}{milliseconds(each.ms):>8}  fitness {each.fitness:.4f}  {what}"
        )
    if status.weights:
        lines.append(f"Weights   {status.weights}")
    if status.state == "out of time":
        lines.append(f"Next      {status.resume_command} --time LONGER")
    elif status.state == "interrupted":
        lines.append(f"Next      {status.resume_command}")
    elif status.state == "finished" and status.weights and status.trade_off:
        lines.append(f"Next      aro predict {shlex.quote(status.weights)} IMAGES --out predictions")
    elif status.state == "finished" and status.best:
        lines.append(f"Next      aro export {shlex.quote(status.run)} -o best.yaml")
    return lines


def progress_lines(status: Status) -> list[str]:
    """The lines on the trials so far, which the live progress shows too."""
    counts = [f"{count} {name}" for name, count in status.trials.items() if count or name == "complete"]
    if status.state == "running":
        counts.append(f"{len(status.running)} running")
    if status.unfinished:
        counts.append(f"{len(status.unfinished)} unfinished")
    left = f"; about {duration(status.seconds_left)} left" if status.seconds_left else ""
    budget = f" of {status.budget}" if is_budget(status.budget, status.time_limit) else ""
    clock = f" in {duration(status.seconds_used)}" if status.time_limit or status.unfinished else ""
    clock += f" of {duration(status.time_limit)}" if status.time_limit else ""
    spent = f"{status.spent:.1g}" if 0 < status.spent < 0.1 else f"{status.spent:.1f}"
    lines = [f"Trials    {', '.join(counts)}; {spent}{budget} trainings spent{clock}{left}"]
    for each in status.unfinished[:_LISTED]:
        where = f": epoch {each.epochs}/{each.length}, after {duration(each.seconds)}" if each.epochs else ""
        lines.append(f"Open      trial {each.trial}{where}")
    for each in status.running[:_LISTED]:
        where = (
            f"epoch {each.epochs}/{each.length}, fitness {figure(each.fitness or 0)}, {each.device}"
            if each.epochs
            else "starting"
        )
        lines.append(f"Running   trial {each.trial}: {where}")
    if status.defaults:
        lines.append(f"Defaults  {_score(status.defaults)}")
    if status.trade_off and status.conclusion.fresh_runs:
        return lines  # The best of the small trials says nothing beside the result.
    if status.best and status.best == status.defaults:
        lines.append("Best      the defaults")
    elif status.best:
        lines.append(f"Best      {_score(status.best)}, on one seed")
    return lines


def _score(score: Score) -> str:
    return f"trial {score.trial}, {scores(score.fitness, score.map50, score.map50_95)}"
