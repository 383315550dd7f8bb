import pytest
import torch

from aro_detector.data import TrainingData


@pytest.fixture(scope="session")
def data(dataset):
    return TrainingData(dataset, 64, torch.device("cpu"))
