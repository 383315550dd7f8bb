import pytest
import torch

from aro_detector.data.loading import TrainingData


@pytest.fixture(scope="session")
def data(dataset):
    return TrainingData(dataset, 64, torch.device("cpu"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
