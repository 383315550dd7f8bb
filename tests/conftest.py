import json
import os
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
from filelock import FileLock

from aro_datasets.dataset.shards import open_dataset
from aro_datasets.storage.store import open_store
from aro_datasets.synthetic import generate
from s3_proxy import FaultyS3
from support import free_port, listening, wait_for

os.environ["HF_HUB_OFFLINE"] = "1"  # The hub's client reads it on import, which is before any fixture.

_LONGEST_FIRST = ("cluster/", "cli/test_main_job", "cli/test_wheel", "tune/", "benchmarks/", "detector/", "")


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="Run the fault suite at full length.")


def pytest_collection_modifyitems(items):
    """Puts the longest files first when workers share them, so that the workers end together."""

    def rank(item):
        return next(
            place for place, start in enumerate(_LONGEST_FIRST) if item.nodeid.startswith(f"tests/{start}")
        )

    if "PYTEST_XDIST_WORKER" in os.environ:
        items.sort(key=rank)


@pytest.fixture(scope="session", autouse=True)
def _isolated(tmp_path_factory):
    """No test may reach the user's cache, AWS account or cluster."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_") or name == "RAY_ADDRESS"]:
            patch.delenv(name)
        for name, value in {
            "ARO_CACHE_DIR": str(tmp_path_factory.mktemp("cache")),
            "RAY_worker_niceness": "0",  # Or other work on the machine starves the trials.
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ACCESS_KEY_ID": "testkey",
            "AWS_SECRET_ACCESS_KEY": "testsecret",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{free_port()}",
        }.items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="module")
def quick_imports():
    """Shortens the start of each Python process, for files whose tests start many."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).with_name("quick_imports")), prepend=os.pathsep)
        yield


@pytest.fixture(scope="session")
def s3_server(_isolated, tmp_path_factory):
    import boto3  # The GPU check runs without it.

    port = os.environ["AWS_ENDPOINT_URL"].rpartition(":")[2]
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port]
    if shutil.which("minio"):
        command = ["minio", "server", str(tmp_path_factory.mktemp("minio")), "--address", f"127.0.0.1:{port}"]
    settings = {"MINIO_ROOT_USER": "testkey", "MINIO_ROOT_PASSWORD": "testsecret"}
    settings |= dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off")
    server = subprocess.Popen(
        command, env=os.environ | settings, stdout=subprocess.DEVNULL, stderr=subprocess.STDOUT
    )

    try:
        wait_for(lambda: listening(int(port)))
        client = boto3.Session().client("s3")
        client.create_bucket(Bucket="tests")
        yield client
    finally:
        server.kill()
        server.wait()


@pytest.fixture
def s3_prefix(s3_server):
    return f"s3://tests/{uuid.uuid4().hex}"


@pytest.fixture
def faulty_s3(s3_server):
    with FaultyS3(os.environ["AWS_ENDPOINT_URL"]) as proxy:
        yield proxy
        proxy.shutdown()


@pytest.fixture(params=["folder", "s3"])
def store(request, tmp_path):
    return open_store(
        str(tmp_path / "store") if request.param == "folder" else request.getfixturevalue("s3_prefix")
    )


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """A small generated dataset, which tests must not change."""
    folder = tmp_path_factory.mktemp("scenes")
    generate(folder, train=16, val=8, size=96)
    return folder


@pytest.fixture(scope="session")
def dataset(scenes):
    return open_dataset(str(scenes))


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("ARO_TEST_DATA")
    if not folder or not Path(folder, "aquarium").is_dir():
        pytest.skip("ARO_TEST_DATA does not name a folder that holds aquarium and bccd")
    return Path(folder)


@pytest.fixture(scope="session")
def learned(dataset, tmp_path_factory):
    """Weights that have learned the enhanced scenes, and their last validation. All workers share them."""
    from aro_detector.data.loading import TrainingData
    from aro_detector.training.startup import start_runtime
    from aro_detector.training.weights import Weights
    from trainings import outcome, trainer

    folder = tmp_path_factory.getbasetemp()
    folder = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    weights, last = folder / "learned.pt", folder / "learned.json"
    with FileLock(folder / "learned.lock"):
        if not last.exists():
            runtime, values = start_runtime(), {"batch": 8, "mosaic": 0.0, "scale": 0.1, "enhance": "underwater"}
            training = trainer(TrainingData(dataset, 96, runtime.device), runtime, "yolov5-n", 60, **values)
            validation = outcome(training)[0][-1]
            weights.write_bytes(training.weights().to_bytes())
            last.write_text(json.dumps(validation))
    return Weights.from_bytes(weights.read_bytes(), "weights"), json.loads(last.read_text())
