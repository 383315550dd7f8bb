"""Tests of the whole system: `aro` commands in processes of their own, on real Ray clusters, Slurm and S3.

tests/tune/cluster tests the modules of aro_cluster.tune.cluster one by one, in the test's own process.
"""

import os
import shutil
import signal
import subprocess
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import psutil
import pytest

from aro_cluster.run.replay import Run
from aro_datasets.storage.store import open_store
from aro_datasets.text import to_yaml
from clusters import Cluster, kill, new_mark
from support import ARO, aro, read_table, wait_for


@pytest.fixture(scope="module", autouse=True)
def _quick_imports(quick_imports):
    """For every file here."""


@pytest.fixture
def long(request):
    return request.config.getoption("--long")


@pytest.fixture
def new_cluster(s3_server):
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(closing(Cluster(**options)))


class CheapSearch:
    """A search of cheap_training.py. Its commands run in a folder of their own, as a user's would.

    While the file `hold` exists, trials wait in their third epoch.
    """

    def __init__(self, folder, location):
        self.folder, self.location, self.environment = folder, location, {}
        self.mark, self._marking = new_mark()
        self.hold = folder / "epochs.hold"
        shutil.copy(Path(__file__).with_name("cheap_training.py"), folder)

    def arguments(self, space=None, **spec):
        fixed = {"log": str(self.folder / "epochs.log"), "seconds": 0.05} | (space or {})
        spec = {"trainer": "cheap_training:train", "epochs": 3, "budget": 4, "plateau": 0} | spec
        (self.folder / "spec.yaml").write_text(
            to_yaml(spec | {"space": {"x": {"low": 0.0, "high": 1.0}, **fixed}})
        )
        return ["spec.yaml", "--out", self.location]

    def aro(self, *arguments, **options):
        return aro(*arguments, **{"cwd": self.folder, "env": self._environment()} | options)

    def start(self, *arguments):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        # A shell's background job inherits an ignored Ctrl-C.
        pipes["preexec_fn"] = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        return psutil.Popen([*ARO, *map(str, arguments)], cwd=self.folder, env=self._environment(), **pipes)

    def wait(self, process, condition, seconds=180):
        wait_for(lambda: process.poll() is not None or condition(), seconds)
        assert process.poll() is None, process.stderr.read()

    def epochs(self):
        """Rows of trial, epoch, time and node."""
        log = self.folder / "epochs.log"
        rows = [line.split() for line in log.read_text().split("\n")[:-1]] if log.exists() else []
        return [(int(trial), int(epoch), float(at), node) for trial, epoch, at, node in rows]

    @property
    def store(self):
        return open_store(self.location)

    @property
    def run(self):
        return Run.open(self.location)

    def assert_sound(self):
        """Each score is right, no trial trained after its end, and the tables say what the journal says."""
        run = self.run
        assert not any(trial.broke for trial in run.ended.values())
        for number, trial in run.ended.items():
            final = 1 - (run.values(number)["x"] - 0.8) ** 2
            expected = [final * epoch / run.length(number) for epoch in range(1, len(trial.curve) + 1)]
            assert [point["fitness"] for point in trial.curve] == pytest.approx(expected)
        assert not [row for row in self.epochs() if row[0] in run.ended and row[2] > run.ended[row[0]].time]
        assert [(row["trial"], row["status"], row["fitness"]) for row in read_table(self.location)] == [
            (trial.trial, trial.status, trial.fitness) for trial in run.ended.values()
        ]
        assert [row["fitness"] for row in read_table(self.location, "epochs.parquet")] == [
            point["fitness"] for trial in run.ended.values() for point in trial.curve
        ]
        return run

    def _environment(self):
        return os.environ | self._marking | self.environment


@pytest.fixture
def cheap(tmp_path, s3_prefix):
    search = CheapSearch(tmp_path, f"{s3_prefix}/a run; $(false) 'here'")
    yield search
    kill(search.mark)
