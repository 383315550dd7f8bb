import os
import subprocess
import sys
import zipfile
from pathlib import Path

from support import aro, read_table


def test_the_demo_runs_from_the_wheel_beside_other_top_level_names(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=Path(__file__).parents[2], check=True)
    site = tmp_path / "site"
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site)
    assert {path.name for path in site.iterdir() if not path.suffix} == {
        "aro_cluster",
        "aro_datasets",
        "aro_detector",
    }
    for name in ("datasets", "detector"):
        (site / f"{name}.py").write_text("raise SystemExit('the wrong module')")

    done = aro("demo", cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})
    assert "synthetic" in done.stdout
    assert {row["status"] for row in read_table(tmp_path / "aro-demo/run")} <= {"complete", "stopped", "diverged"}
    assert read_table(tmp_path / "aro-demo/final", "epochs.parquet")[-1]["map50"] > 0.5
