"""The launcher's files, through Ray's own launcher and autoscaler. No command reaches another machine."""

import json
import shutil
import subprocess
import sys
import uuid
from pathlib import Path
from unittest import mock

import pytest
from ray.autoscaler._private.autoscaler import StandardAutoscaler
from ray.autoscaler._private.load_metrics import LoadMetrics
from ray.autoscaler._private.util import prepare_config, with_envs
from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig
from ray.autoscaler.v2.scheduler import ResourceDemandScheduler, SchedulingRequest
from ray.autoscaler.v2.schema import AutoscalerInstance
from ray.core.generated.autoscaler_pb2 import NodeState, NodeStatus
from ray.core.generated.instance_manager_pb2 import Instance, NodeKind

from aro_datasets.text import read_yaml

ROOT = Path(__file__).parents[2]


def on_premises(workers):
    config = read_yaml(ROOT / "cluster_configs/on-premises.yaml")
    config["cluster_name"] = uuid.uuid4().hex  # Ray keeps a provider for each name.
    config["provider"] |= {"head_ip": "127.0.0.10", "worker_ips": [f"127.0.0.{11 + n}" for n in range(workers)]}
    return prepare_config(config)


def head_environment(config, folder):
    """What `ray start --head` finds under `ray up`. A stand-in for `ray` prints it."""
    stand_in = folder / "ray"
    stand_in.write_text(f"#!{sys.executable}\nimport json, os\nprint(json.dumps(dict(os.environ)))")
    stand_in.chmod(0o755)
    given = {"RAY_enable_autoscaler_v2": "1", "RAY_CLOUD_INSTANCE_ID": "head", "RAY_NODE_TYPE_NAME": "head"}
    command = with_envs(config["head_start_ray_commands"], given)[-1]
    return json.loads(subprocess.check_output([shutil.which("bash"), "-c", command], env={"PATH": str(folder)}))


def version_1(config):
    """Ray's autoscaler, with its real provider, and without the SSH that sets a worker up."""
    config["provider"] |= {"disable_node_updaters": True, "foreground_node_launch": True}
    return StandardAutoscaler(lambda: config, LoadMetrics(), mock.Mock(), update_interval_s=0, max_failures=0)


def workers_of(autoscaler):
    autoscaler.update()
    return autoscaler.provider.non_terminated_nodes({"ray-node-type": "worker"})


def launched_by_version_2(config):
    settings, kind = AutoscalingConfig(config, skip_content_hash=True), config["head_node_type"]
    head = AutoscalerInstance(
        im_instance=Instance(instance_type=kind, status=Instance.RAY_RUNNING, node_kind=NodeKind.HEAD),
        ray_node=NodeState(ray_node_type_name=kind, status=NodeStatus.RUNNING),
        cloud_instance_id="head",
    )
    request = SchedulingRequest(
        disable_launch_config_check=True,
        node_type_configs=settings.get_node_type_configs(),
        max_num_nodes=settings.get_max_num_nodes(),
        current_instances=[head],
    )
    return sum(each.count for each in ResourceDemandScheduler().schedule(request).to_launch)


@pytest.fixture(autouse=True)
def _in_the_clone(monkeypatch, tmp_path):
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path / "state"))


@pytest.mark.parametrize("workers", [1, 2, 4])
def test_every_listed_machine_becomes_a_worker_and_a_lost_one_comes_back(workers, tmp_path):
    config = on_premises(workers)
    assert launched_by_version_2(config) == workers - 1, "Version 2 is mended, and on-premises.yaml can use it."
    environment = head_environment(config, tmp_path)
    assert environment["RAY_enable_autoscaler_v2"] == "0"
    assert "RAY_CLOUD_INSTANCE_ID" not in environment  # By this, aro would take the cluster for one that grows.

    autoscaler, listed = version_1(config), config["provider"]["worker_ips"]
    assert workers_of(autoscaler) == listed
    autoscaler.provider.terminate_node(listed[0])
    assert workers_of(autoscaler) == listed
