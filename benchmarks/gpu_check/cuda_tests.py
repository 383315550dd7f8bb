"""The parts that run CUDA tests. A CUDA error would fail all later tests in its process, so there are several."""

import os
from collections import Counter
from pathlib import Path

import pytest

from gpu_check.task import Task

_FOLDER = Path(__file__).parents[2] / "tests" / "detector"


class _Recorder:
    def __init__(self, task: Task) -> None:
        self._task = task
        self.counts: Counter[str] = Counter()
        self._failed: list[str] = []

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._task.record(last_begun=nodeid)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self._failed.append(report.nodeid)
            self._task.record(failed=self._failed)
            print(report.longreprtext)  # Now, because a later test may hang.
        if report.when == "call" or not report.passed:
            self.counts[report.outcome] += 1
            self._task.record(tests=self.counts)


def run(task: Task, keywords: str) -> None:
    os.environ.update(OMP_NUM_THREADS="1", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    recorder = _Recorder(task)
    options = ["-v", "--no-summary", "-p", "no:cacheprovider", f"--basetemp={task.path(task.part)}"]
    status = pytest.main([str(_FOLDER), "-m", "cuda", "-k", keywords, *options], [recorder])
    task.require(status == pytest.ExitCode.OK, f"pytest ended with {pytest.ExitCode(status).name}.")
    task.require(recorder.counts["passed"] or not task.gpu, "Every test was skipped.")
