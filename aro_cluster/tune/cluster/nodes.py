"""Which of a cluster's nodes may train: those that have passed their checks, and have not been set aside."""

import math
import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

import ray
from packaging.version import Version
from ray.exceptions import RayError

from aro_cluster.driver.lease import Lease
from aro_cluster.run.log import Log
from aro_cluster.trainers import RunTrainer
from aro_cluster.tune.cluster import preflight
from aro_cluster.tune.cluster.placing import cause_of, ready
from aro_cluster.tune.cluster.preflight import Needs, Node, NodeReport

_CHECK_SECONDS = 300
_TRIES = 2
"""Checks before a node is set aside for a fault that may go away."""
_FIRST_PAUSE_SECONDS = 5
"""It doubles, so that a node that stays bad is left idle for the autoscaler to end."""
_STORAGE_PAUSE_SECONDS = 300
_VOTE_SECONDS = 30
"""How long the first nodes to report wait for the others, to learn which versions most of them have."""


@dataclass
class _Check:
    due: float = 0
    """When the next try starts, or the running one is given up."""
    future: Any = None
    failures: int = 0
    in_outage: bool = False
    """The driver could not reach the store either."""


class Nodes:
    """Checks each node that joins, and sets the bad ones aside.

    `needs` is None for the private Ray, whose one node is this machine and is not checked.
    """

    def __init__(self, lease: Lease, log: Log, trainer: RunTrainer, needs: Needs | None) -> None:
        self._lease, self._log, self._trainer, self._needs = lease, log, trainer, needs
        self._known: dict[str, Node] = {}
        self._checks: dict[str, _Check] = {}
        self._reports: dict[str, NodeReport] = {}
        self._vote_ends = math.inf
        self._versions: dict[tuple[bool, str], str] = {}
        """The agreed version of each package, for nodes with GPUs and for those without."""
        self._proven: set[str] = set()
        self._storage_faults: Counter[str] = Counter()
        self.driver: str = ray.get_runtime_context().get_node_id()
        self.alive: dict[str, Node] = {}
        self.lost: set[str | None] = set()
        self.usable: set[str] = set()
        self.aside: dict[str, NodeReport] = {}
        """The bad nodes and their problems, including nodes that have left the cluster."""
        self.bad_in_a_row: set[str] = set()
        """The nodes set aside since a new node last ended a trial."""
        self.holders: dict[str, str] = {}
        """For a folder on a node's own disk, that node. It may export it to the others."""

    @property
    def undecided(self) -> set[str]:
        """The nodes that are still being checked."""
        return self.alive.keys() - self.usable - self.aside.keys()

    def look(self) -> None:
        """Reads the cluster's nodes again, and moves their checks on, without waiting."""
        nodes = ray.nodes()
        self.alive = {node["NodeID"]: node for node in nodes if node["Alive"]}
        self.lost = {node["NodeID"] for node in nodes if not node["Alive"]}
        for new in self.alive.keys() - self._known.keys():
            self._known[new] = self.alive[new]
            if self._needs:
                self._checks[new] = _Check()
            else:
                self.usable.add(new)
        self.usable &= self.alive.keys()
        self._checks = {node: check for node, check in self._checks.items() if node in self.alive}
        self._reports = {node: report for node, report in self._reports.items() if node in self.alive}
        self._advance_checks()
        self._judge_reports()

    def set_aside(self, node: str, *problems: str) -> None:
        report = NodeReport(preflight.name_of(self._known[node]), list(problems))
        if node not in self.aside:
            if self._needs or len(self.alive) > 1:
                self._log.add(f"{report.name} is set aside, and gets no trial: {' '.join(problems)}")
            self.bad_in_a_row.add(node)
        self.usable.discard(node)
        self.aside[node] = report

    def check_later(self, node: str) -> None:
        """Checks the node again after a pause that doubles each time: its fault may be the shared storage's."""
        if self._needs and node not in self._checks:
            pause = _STORAGE_PAUSE_SECONDS * 2 ** self._storage_faults[node]
            self._storage_faults[node] += 1
            self._checks[node] = _Check(time.monotonic() + pause, failures=_TRIES)

    def ended_a_trial(self, node: str) -> None:
        if node not in self._proven:
            self._proven.add(node)
            self.bad_in_a_row.clear()

    def _advance_checks(self) -> None:
        now = time.monotonic()
        done = ready([check.future for check in self._checks.values() if check.future])
        for node, check in list(self._checks.items()):
            check.in_outage |= not self._lease.store_answers
            if check.future in done:
                try:
                    report = ray.get(check.future)
                except RayError as error:
                    report = self._unfinished(node, f"Its check crashed. {cause_of(error)}")
                self._take(node, report, excused=check.in_outage and report.may_pass)
            elif check.future and now > check.due:
                ray.cancel(check.future, force=True)
                self._take(node, self._unfinished(node, f"Its check hung for {_CHECK_SECONDS} s."))
            elif now > check.due:
                assert self._needs
                future = preflight.inspect(self.alive[node], self._needs, self._trainer.check)
                self._checks[node] = _Check(now + _CHECK_SECONDS, future, check.failures)

    def _unfinished(self, node: str, problem: str) -> NodeReport:
        return NodeReport(preflight.name_of(self._known[node]), [problem], may_pass=True)

    def _take(self, node: str, report: NodeReport, excused: bool = False) -> None:
        now, failures = time.monotonic(), self._checks.pop(node).failures + (not excused)
        if report.may_pass:
            self._checks[node] = _Check(now + _FIRST_PAUSE_SECONDS * 2 ** max(failures - 1, 0), None, failures)
        if failures >= _TRIES or not report.may_pass:
            self._reports[node] = report
            self._vote_ends = min(self._vote_ends, now + _VOTE_SECONDS)

    def _judge_reports(self) -> None:
        votes: dict[tuple[bool, str], Counter[str]] = defaultdict(Counter)
        for node, report in self._reports.items():
            for package, version in report.versions.items():
                if not report.problems and (key := self._version_key(node, package)) not in self._versions:
                    votes[key][version] += 1
        others_to_report = any(not check.failures for check in self._checks.values())
        if votes and others_to_report and time.monotonic() < self._vote_ends:
            return
        for key, counts in votes.items():
            self._versions[key] = max(counts.items(), key=lambda each: (each[1], Version(each[0])))[0]
        reports, self._reports, self._vote_ends = self._reports, {}, math.inf
        for node in sorted(reports, key=lambda node: (node != self.driver, bool(reports[node].problems))):
            if problems := reports[node].problems + self._differences(node, reports[node]):
                self.set_aside(node, *problems)
                continue
            self.usable.add(node)
            self.bad_in_a_row.discard(node)
            if self.aside.pop(node, None):
                self._log.add(f"{reports[node].name} has now passed its checks.")

    def _differences(self, node: str, report: NodeReport) -> list[str]:
        """Lists the problems that show only when the node is compared with the others."""
        problems = [
            f"It has {package} {version}, and the other workers have {agreed}."
            for package, version in report.versions.items()
            if version != (agreed := self._versions.get(self._version_key(node, package), version))
        ]
        for folder in report.on_own_disk:
            if node == self.driver or not report.problems:
                self.holders.setdefault(folder, node)
            if self.holders.get(folder) != node:
                problems.append(preflight.on_own_disk(folder))
        return problems

    def _version_key(self, node: str, package: str) -> tuple[bool, str]:
        return bool(self._known[node]["Resources"].get("GPU")), package
