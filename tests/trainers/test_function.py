import dataclasses
import io
import sys
import uuid
import zipfile

import pytest

from aro_cluster import api
from aro_cluster.driver.assignments import defaults_assignment
from aro_cluster.driver.creation import create_or_reopen
from aro_cluster.run.replay import Run
from aro_cluster.trainers.kinds import trainer_of
from aro_cluster.trainers.space import read_space
from aro_cluster.trainers.specs import load_spec
from aro_cluster.trainers.user_code import archive_of
from aro_datasets.errors import AroError, UnusableGpuError
from aro_datasets.schema import NoData
from aro_datasets.storage.store import open_store
from support import invoke, play, write_files

SPACE = {"x": {"low": 0.0, "high": 1.0}}


@pytest.fixture
def module(tmp_path, monkeypatch):
    """A name that no other test has imported."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    return f"m{uuid.uuid4().hex}"


def opened(module, body, folder, **spec):
    sys.modules.pop(module, None)  # As in a new process.
    sys.path[:] = [place for place in sys.path if not place.endswith(".zip")]
    write_files(folder, {f"{module}.py": f"def train(values, trial):\n    {body}\n"})
    spec = load_spec(None, {"trainer": f"{module}:train", "space": SPACE, "epochs": 10, "budget": 8} | spec)
    return create_or_reopen(spec, NoData(), open_store(str(folder / "run")))


def run_of(*arguments, **spec):
    return opened(*arguments, **spec).run


@pytest.mark.parametrize(
    ("body", "scale", "points"),
    [
        ("return values['x']", 1, 1),
        ("return {'map50': values['x'], 'map50_95': 0, 'note': 'text'}", 0.1, 1),
        ("for _ in range(10): yield {'fitness': values['x'], 'epoch': 'first'}", 1, 10),
        ("yield from [0] * 9 + [values['x']]; raise SystemExit(0)", 1, 10),
    ],
)
def test_a_function_may_return_or_yield_and_costs_a_full_training(module, tmp_path, body, scale, points):
    run = run_of(module, body, tmp_path, early_stop=False)
    play(run, trainer_of(run))
    results = api.open_run(tmp_path / "run")
    trials = results.trials().to_pylist()
    assert [(row["fitness"], row["epochs"]) for row in trials] == [(scale * row["hp.x"], points) for row in trials]
    assert (len(trials), results.status().spent, results.status().conclusion.outcome) == (8, 8, "better")
    assert results.hyperparameters()["x"] == max(row["hp.x"] for row in trials)
    with pytest.raises(AroError, match="mean something else"):
        results.export(format="ultralytics")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("pass", "must yield or return"),
        ("raise SystemExit(2)", r"sys.exit\(2\)"),
        ("trial.data", "no --data"),
        ("while True: yield 1", "more than 10 results"),
        ("yield from [0, 1]", "2 of 10 results"),
        ("yield 1", "1 of 10 results"),
        ("yield from range(10); raise OSError('no upload')", "no upload"),
    ],
)
def test_a_broken_function_is_named_and_may_be_mended_until_it_has_a_result(module, tmp_path, body, cause):
    run = run_of(module, body, tmp_path)
    with pytest.raises(AroError, match=cause):
        play(run, trainer_of(run))
    run, _, code = opened(module, "return values['x']", tmp_path)
    play(run, dataclasses.replace(trainer_of(run), code=code), events=3, code=code)
    assert Run.open(run.store.location).code == code
    with pytest.raises(AroError, match=f"code: {module}.py changed"):
        run_of(module, "return -values['x']", tmp_path)


@pytest.mark.parametrize("score", ["'fitness': x, 'map50': nan", "'map50': x, 'map50_95': x"])
def test_a_side_metric_that_is_not_finite_is_recorded_as_missing(module, tmp_path, score):
    result = f"{{{score}, 'loss': nan, 'ratio': float('inf')}}"
    loop = f"for _ in range(trial.first_epoch, 10): trial.save(b''); yield {result}"
    body = f"x, nan = values['x'], float('nan')\n    {loop}"
    run = run_of(module, body, tmp_path, early_stop=False)
    play(run, trainer_of(run), events=3)
    run = play(Run.open(run.store.location), trainer_of(run))
    results = api.open_run(tmp_path / "run")
    assert run.ended[0].resumed
    assert set(results.trials()["status"].to_pylist()) == {"complete"}
    assert results.epochs()["loss"].to_pylist() == [None] * 80
    assert invoke("report", tmp_path / "run", "-o", tmp_path / "report.html").exit_code == 0


def test_a_function_that_saves_nothing_starts_again(module, tmp_path):
    run = run_of(module, "yield from range(trial.first_epoch, trial.epochs)", tmp_path, budget=1)
    play(run, trainer_of(run), events=3)
    run = play(Run.open(run.store.location), trainer_of(run))
    assert [point["fitness"] for point in run.ended[0].curve] == list(range(10))


def test_a_module_that_exits_on_import_is_an_error(module, tmp_path):
    files = {f"{module}.py": "import sys\nsys.exit(0)", "spec.yaml": "space: {x: {low: 0.0, high: 1.0}}"}
    write_files(tmp_path, files)
    done = invoke("search", "spec.yaml", "--trainer", f"{module}:train", "--out", "run")
    assert done.exit_code == 1
    assert "sys.exit(0) on import" in done.stderr


def test_only_the_code_that_the_function_imports_is_stored(module, tmp_path):
    files = {
        f"{module}/job.py": "from . import sibling\ndef train(values, trial):\n    import late.inner",
        f"{module}/sibling.py": "import os",
        "late/__init__.py": "",
        "late/inner.py": "from .. import nothing\nfrom .deep import name",
        "late/deep.py": "",
    }
    write_files(tmp_path, files | {"keys.py": "SECRET = 1", f"{module}/.env": "SECRET=1"})
    assert set(zipfile.ZipFile(io.BytesIO(archive_of(f"{module}.job:train"))).namelist()) == {
        *files,
        "late/",
        f"{module}/",
    }
    with pytest.raises(AroError, match="no attribute 'fit'"):
        archive_of(f"{module}.job:fit")


def test_a_functions_space_keeps_its_names_and_types(tmp_path):
    text = "Trainer: m:f\nSpace:\n  LR: {Low: 1e-5, High: 1e-1, log: true}\n  depth: {low: 1, high: 9}\n"
    (tmp_path / "spec.yaml").write_text(
        text + "  kind: {choices: [A, b]}\n  size: {choices: [1, 2.5]}\n  amp: true"
    )
    _, defaults = read_space(load_spec(tmp_path / "spec.yaml", {}).space)
    assert defaults == {"LR": pytest.approx(1e-3), "depth": 5, "kind": "A", "size": 1.0, "amp": True}
    assert list(map(type, defaults.values())) == [float, int, str, float, bool]


@pytest.mark.parametrize(
    "entry",
    [
        [1, 2],
        {"low": 1},
        {"low": 2, "high": 1},
        {"low": 0, "high": 1, "default": 2},
        {"choices": [1, "a"]},
        {"choices": []},
    ],
)
def test_a_bad_entry_is_refused_by_name(entry):
    with pytest.raises(AroError, match="depth"):
        read_space({"depth": entry})


def test_a_function_that_imports_torch_late_gives_no_result_beside_an_unusable_gpu(module, tmp_path, monkeypatch):
    def require_gpu():
        raise UnusableGpuError("The driver is too old.")

    monkeypatch.setattr("aro_detector.device.gpu.require_gpu", require_gpu)
    run = run_of(module, "import sys; sys.modules['torch'] = sys; yield 1.0", tmp_path)
    monkeypatch.delitem(sys.modules, "torch")
    training = trainer_of(run).start(defaults_assignment(run, 1, 1, gpu=True), None)
    with pytest.raises(UnusableGpuError):
        next(training.epochs())
