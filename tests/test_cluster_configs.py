import os
import re
import shlex
from pathlib import Path

import botocore.session
import jsonschema
import kubernetes_validate
import pytest
import ray
from botocore.validate import validate_parameters
from ray.autoscaler._private.util import prepare_config, validate_config

import aro_cluster
from aro_cluster.cli import main
from aro_cluster.run.creation import refuse_unworkable
from aro_cluster.run.spec import load_spec
from aro_datasets.text import read_yaml

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "cluster_configs"
AWS = botocore.session.get_session()


@pytest.mark.parametrize("name", ["aws.yaml", "on-premises.yaml"])
def test_launcher_files_fit_rays_schema_and_keep_the_dashboard_private(name):
    config = prepare_config(read_yaml(FOLDER / name))
    validate_config(config)
    assert all((ROOT / source).exists() for source in config["file_mounts"].values())
    assert "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1]
    assert (config["auth_mode"], config["provider"].get("security_group")) == ("token", None)


def test_aws_nodes_are_valid_requests_for_the_roles_that_we_define():
    shape = AWS.get_service_model("ec2").operation_model("RunInstances").input_shape
    resources = read_yaml(FOLDER / "aws-roles.yaml")["Resources"].values()
    profiles = {each["Properties"].get("InstanceProfileName") for each in resources}
    for node in read_yaml(FOLDER / "aws.yaml")["available_node_types"].values():
        request = node["node_config"]
        validate_parameters(request | {"MinCount": 1, "MaxCount": 1}, shape)
        assert request["InstanceType"] in shape.members["InstanceType"].enum
        assert request["IamInstanceProfile"]["Name"] in profiles


def test_the_roles_name_real_actions_and_reach_one_bucket():
    resources = read_yaml(FOLDER / "aws-roles.yaml")["Resources"]
    bucket = resources["BucketPolicy"]["Properties"]["PolicyDocument"]["Statement"]
    assert all(each["Resource"]["Fn::Sub"].startswith("arn:aws:s3:::${Bucket}") for each in bucket)
    (policy,) = resources["HeadRole"]["Properties"]["Policies"]
    for action in {action for each in policy["PolicyDocument"]["Statement"] for action in each["Action"]}:
        service, name = action.split(":")
        assert service != "s3"
        assert action == "iam:PassRole" or name in AWS.get_service_model(service).operation_names


def test_kuberay_pods_fit_the_kubernetes_schema_and_our_versions():
    cluster, job = (read_yaml(FOLDER / f"kuberay/ray{kind}.yaml")["spec"] for kind in ("cluster", "job"))
    assert (job["rayClusterSpec"], cluster["rayVersion"]) == (cluster, ray.__version__)
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "aro"}, **group["template"]}
        kubernetes_validate.validate(pod, kubernetes_validate.utils.latest_version(), strict=True)
        assert pod["spec"]["containers"][0]["image"] == f"aro-cluster:{aro_cluster.__version__}"
    _, command, *arguments = shlex.split(job["entrypoint"])
    assert main.commands[command].make_context(command, arguments).params["address"] == "auto"


def closed(schema):
    """Kubernetes drops unknown keys, where we want to hear of them."""
    if not isinstance(schema, dict):
        return schema
    strict = {"additionalProperties": False} if schema.get("type") == "object" and "properties" in schema else {}
    return strict | {key: closed(value) for key, value in schema.items()}


@pytest.mark.parametrize("kind", ["raycluster", "rayjob"])
def test_kuberay_manifests_fit_its_crds(kind):
    if not (folder := os.environ.get("ARO_TEST_CRDS")):
        pytest.skip("ARO_TEST_CRDS does not name KubeRay's ray-operator/config/crd/bases")
    import yaml

    versions = yaml.safe_load(Path(folder, f"ray.io_{kind}s.yaml").read_text())["spec"]["versions"]
    (schema,) = (each["schema"]["openAPIV3Schema"] for each in versions if each["name"] == "v1")
    jsonschema.validate(read_yaml(FOLDER / f"kuberay/{kind}.yaml"), closed(schema))


def test_the_dockerfile_copies_all_that_the_wheel_is_built_from():
    lines = re.findall(r"^COPY (.*) \S+$", (FOLDER / "Dockerfile").read_text(), re.M)
    copied = {source for line in lines for source in line.split()}
    assert all((ROOT / source).exists() for source in copied)
    assert {
        "aro_cluster",
        "detector/aro_detector",
        "datasets/aro_datasets",
        "pyproject.toml",
        "README.md",
    } <= copied


@pytest.mark.parametrize("file", sorted((FOLDER / "searches").iterdir()), ids=lambda file: file.name)
def test_the_example_searches_load(file):
    spec = load_spec(file, {})
    refuse_unworkable(spec)
    assert spec.epochs == read_yaml(file)["epochs"]
