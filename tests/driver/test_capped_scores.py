"""What an earlier release scored with fixed limits is never compared with new scores."""

from unittest import mock

import pytest

from aro_cluster.driver import creation
from aro_cluster.driver.capped_scores import refuse_capped_scores
from aro_cluster.run.records import RunCreated
from aro_datasets.dataset.shards import open_dataset
from support import SMALL_MODEL, ToyTrainer, invoke, new_run, play, write_files


def squares(folder, count):
    rows = "\n".join(f"0 {(i % 16 + 0.5) / 16} {(i // 16 + 0.5) / 16} 0.05 0.05" for i in range(count))
    files = {"data.yaml": "names: [a]"}
    for split in ("train", "val"):
        files |= {f"images/{split}/a.png": (96, 96), f"labels/{split}/a.txt": rows}
    return write_files(folder, files)


@pytest.mark.parametrize(("count", "old"), [(60, True), (150, False), (150, True)])
def test_only_an_old_run_on_crowded_images_cannot_go_on(tmp_path, count, old):
    with mock.patch.object(
        creation, "RunCreated", lambda *given, **_: RunCreated(*given, limits_follow_data=not old)
    ):
        run = new_run(open_dataset(squares(tmp_path / "data", count)), tmp_path / "run", budget=2)
    play(run, ToyTrainer(tmp_path / "log"))
    assert invoke("resume", tmp_path / "run").exit_code == 0
    if old and count > 100:
        assert "--from" in invoke("resume", tmp_path / "run", "--budget", 4).stderr
        assert invoke("resume", tmp_path / "run").exit_code == 0
    else:
        refuse_capped_scores(run, run.shards)


def test_an_old_training_on_crowded_images_cannot_go_on(tmp_path):
    data, out = squares(tmp_path / "data", 150), tmp_path / "out"
    command = "train", "--data", data, "--out", out, "--imgsz", 64, "--epochs", 1, *SMALL_MODEL
    assert [invoke(*command).exit_code for _ in range(2)] == [0, 0]
    lines = (out / "settings.yaml").read_text().splitlines(keepends=True)
    (out / "settings.yaml").write_text("".join(line for line in lines if "box_limits" not in line))
    assert "--weights" in invoke(*command).stderr
