import importlib.metadata
import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import botocore.session
import jsonschema
import kubernetes_validate
import pytest
import ray
import yaml
from botocore.validate import validate_parameters
from ray.autoscaler._private.util import prepare_config, validate_config

import aro_cluster
from aro_cluster.cli import main
from aro_cluster.driver.creation import refuse_unworkable
from aro_cluster.trainers.specs import load_spec
from aro_datasets.text import read_yaml

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "cluster_configs"
LAUNCHERS = ["aws.yaml", "on-premises.yaml"]
DOCKERFILE = (FOLDER / "Dockerfile").read_text()
AWS = botocore.session.get_session()


@pytest.mark.parametrize("name", LAUNCHERS)
def test_launcher_files_fit_rays_schema_and_keep_the_dashboard_private(name):
    config = prepare_config(read_yaml(FOLDER / name))
    validate_config(config)
    assert all((ROOT / source).exists() for source in config["file_mounts"].values())
    assert "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1]
    assert (config["auth_mode"], config["provider"].get("security_group")) == ("token", None)


@pytest.mark.parametrize("name", LAUNCHERS)
def test_launcher_files_end_the_old_ray_before_they_start_one(name):
    config = read_yaml(FOLDER / name)
    for role in ("head", "worker"):
        first, second = config[f"{role}_start_ray_commands"]
        assert first == "ray stop"
        assert "ray start" in second


@pytest.mark.parametrize("name", LAUNCHERS)
def test_launcher_files_install_every_extra_that_a_search_can_need(name):
    (command,) = (each for each in read_yaml(FOLDER / name)["setup_commands"] if "pip install" in each)
    *_, option, constraints, target = shlex.split(command)
    extras = set(target.removeprefix(".[").removesuffix("]").split(","))
    declared = set(importlib.metadata.metadata("aro-cluster").get_all("Provides-Extra"))
    assert (option, constraints) == ("--constraint", "constraints.txt")
    assert extras == declared - {"onnx", "timm", "benchmarks", "dev"}


def built_wheel(source, out):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", out], cwd=source, check=True)
    return sorted(zipfile.ZipFile(next(out.glob("*.whl"))).namelist())


@pytest.mark.parametrize("name", [*LAUNCHERS, "Dockerfile"])
def test_the_files_that_reach_a_node_build_the_whole_wheel(name, tmp_path):
    if name == "Dockerfile":
        lines = map(str.split, re.findall(r"^COPY (.*)$", DOCKERFILE, re.M))
        copies = {each if target == "./" else target: each for *sources, target in lines for each in sources}
    else:
        mounts = read_yaml(FOLDER / name)["file_mounts"]
        copies = {target.removeprefix("~/aro-cluster/"): source for target, source in mounts.items()}
    (node := tmp_path / "node").mkdir()
    for target, source in copies.items():
        (shutil.copytree if (ROOT / source).is_dir() else shutil.copy)(ROOT / source, node / target)
    assert (node / "constraints.txt").exists()
    assert built_wheel(node, tmp_path / "there") == built_wheel(ROOT, tmp_path / "here")


def test_the_image_finds_the_driver_where_gke_mounts_it():
    variables = dict(re.findall(r"^ENV (\w+)=(.*)$", DOCKERFILE, re.M))
    assert "/usr/local/nvidia/lib64" in variables["LD_LIBRARY_PATH"].split(":")
    assert {"$PATH", "/usr/local/nvidia/bin"} <= set(variables["PATH"].split(":"))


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


def test_the_head_may_create_the_role_for_spot_and_no_other():
    (policy,) = read_yaml(FOLDER / "aws-roles.yaml")["Resources"]["HeadRole"]["Properties"]["Policies"]
    (grant,) = (
        each for each in policy["PolicyDocument"]["Statement"] if "iam:CreateServiceLinkedRole" in each["Action"]
    )
    assert grant["Condition"] == {"StringEquals": {"iam:AWSServiceName": "spot.amazonaws.com"}}


def test_the_documented_aws_commands_name_the_clusters_region():
    region = read_yaml(FOLDER / "aws.yaml")["provider"]["region"]
    text = (ROOT / "docs/cluster-setup.md").read_text() + (FOLDER / "aws-roles.yaml").read_text()
    commands = re.findall(r"^[# ]*aws (?:s3|cloudformation) .*", text, re.M)
    assert len(commands) == 3
    assert all(f"--region {region}" in command for command in commands)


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
    folder = os.environ.get("ARO_TEST_DATA")
    if not folder or not (crd := Path(folder, f"kuberay-crds/ray.io_{kind}s.yaml")).exists():
        pytest.skip("ARO_TEST_DATA has no kuberay-crds, a copy of KubeRay's ray-operator/config/crd/bases")
    definition = yaml.load(crd.read_text(), yaml.CSafeLoader)["spec"]
    text = (FOLDER / f"kuberay/{kind}.yaml").read_text()
    manifest = yaml.safe_load(text)
    schemas = {f"{definition['group']}/{each['name']}": each["schema"] for each in definition["versions"]}
    validator = jsonschema.Draft4Validator(closed(schemas[manifest["apiVersion"]]["openAPIV3Schema"]))
    assert manifest["kind"] == definition["names"]["kind"]
    validator.validate(manifest)
    for right, wrong in {
        "authOptions:": "authOption:",
        "mode: token": "mode: tokens",
        "maxReplicas: 8": "maxReplicas: many",
        "mountPath:": "path:",
        'num-cpus: "0"': "num-cpus: 0",
    }.items():
        assert not validator.is_valid(yaml.safe_load(text.replace(right, wrong))), wrong


@pytest.mark.parametrize("file", sorted((FOLDER / "searches").iterdir()), ids=lambda file: file.name)
def test_the_example_searches_load(file):
    spec = load_spec(file, {})
    refuse_unworkable(spec)
    assert spec.epochs == read_yaml(file)["epochs"]
