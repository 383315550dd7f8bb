import pytest
from ray import cloudpickle

import support
from aro_cluster.tune.cluster.startup import ray_started

cloudpickle.register_pickle_by_value(support)  # Workers cannot import the tests.


@pytest.fixture(scope="module")
def ray_cluster(request):
    """A real Ray, with the resources that the module's RESOURCES names."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_OVERRIDE_RESOURCES", getattr(request.module, "RESOURCES", '{"CPU": 2, "GPU": 0}'))
        with ray_started(None):
            yield
