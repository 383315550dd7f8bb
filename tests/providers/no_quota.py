"""A provider for Ray's autoscaler that fails as its AWS provider does."""

import uuid

from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider
from ray.autoscaler.node_launch_exception import NodeLaunchException


class Provider(FakeMultiNodeProvider):
    def create_node_with_resources_and_labels(self, *arguments):
        raise NodeLaunchException("VcpuLimitExceeded", f"Your vCPU limit is 0. Request {uuid.uuid4()}", None)
