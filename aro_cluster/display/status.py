"""Where a run stands, in lines of text."""

import shlex
import textwrap

from aro_cluster.display.output import duration, scores
from aro_cluster.results.conclusion import figure
from aro_cluster.results.status import Score, Status
from aro_cluster.run.spec import LARGEST_BUDGET

_LISTED = 8
_WIDTH = 110


def status_lines(state: Status) -> list[str]:
    lines = [f"Run       {state.run} ({state.state})", *standing(state)]
    lines += [f"Problem   trial {each.trial} {each.status}: {each.cause}" for each in state.problems[-_LISTED:]]
    for label, text in {
        "Result": state.best and state.conclusion.summary,
        "Warning": state.conclusion.warning,
    }.items():
        lines += textwrap.wrap(text or "", _WIDTH, initial_indent=f"{label:10}", subsequent_indent=" " * 10)
    lines += [
        f"Test      {name}: {scores(each['fitness'], each.get('map50'), each.get('map50_95'))}"
        for name, each in state.conclusion.test.items()
    ]
    if state.weights:
        lines.append(f"Weights   {state.weights}")
    if state.state == "out of time":
        lines.append(f"Next      {state.resume_command} --time LONGER")
    elif state.state == "interrupted":
        lines.append(f"Next      {state.resume_command}")
    elif state.state == "finished" and state.best:
        lines.append(f"Next      aro export {shlex.quote(state.run)} -o best.yaml")
    return lines


def standing(state: Status) -> list[str]:
    counts = [f"{count} {name}" for name, count in state.trials.items() if count or name == "complete"]
    if state.state == "running":
        counts.append(f"{len(state.running)} running")
    if state.unfinished:
        counts.append(f"{len(state.unfinished)} unfinished")
    left = f"; about {duration(state.seconds_left)} left" if state.seconds_left else ""
    budget = "" if state.time_limit and state.budget == LARGEST_BUDGET else f" of {state.budget}"
    clock = f" in {duration(state.seconds_used)}" if state.time_limit or state.unfinished else ""
    clock += f" of {duration(state.time_limit)}" if state.time_limit else ""
    spent = f"{state.spent:.1g}" if 0 < state.spent < 0.1 else f"{state.spent:.1f}"
    lines = [f"Trials    {', '.join(counts)}; {spent}{budget} trainings spent{clock}{left}"]
    for each in state.unfinished[:_LISTED]:
        where = f": epoch {each.epochs}/{each.length}, after {duration(each.seconds)}" if each.epochs else ""
        lines.append(f"Open      trial {each.trial}{where}")
    for each in state.running[:_LISTED]:
        where = (
            f"epoch {each.epochs}/{each.length}, fitness {figure(each.fitness or 0)}, {each.device}"
            if each.epochs
            else "starting"
        )
        lines.append(f"Running   trial {each.trial}: {where}")
    if state.defaults:
        lines.append(f"Defaults  {_score(state.defaults)}")
    if state.best and state.best == state.defaults:
        lines.append("Best      the defaults")
    elif state.best:
        lines.append(f"Best      {_score(state.best)}, on one seed")
    return lines


def _score(score: Score) -> str:
    return f"trial {score.trial}, {scores(score.fitness, score.map50, score.map50_95)}"
