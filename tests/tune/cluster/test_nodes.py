"""How nodes are judged. Where several are needed, they and their reports are made up."""

import time
import timeit
from types import SimpleNamespace

import cv2
import pytest
import ray

from aro_cluster.driver.driver import Driver
from aro_cluster.tune import gpu_packings
from aro_cluster.tune.capacity import Capacity
from aro_cluster.tune.cluster import nodes as nodes_module
from aro_cluster.tune.cluster import preflight
from aro_cluster.tune.cluster.faults import NodeFault
from aro_cluster.tune.cluster.nodes import Nodes
from aro_cluster.tune.cluster.preflight import Needs, NodeReport
from aro_cluster.tune.gpu_packings import GpuPackings
from aro_cluster.tune.tuner import run_tuner
from aro_datasets.errors import AroError
from support import ToyTrainer, new_run, wait_for

pytestmark = pytest.mark.usefixtures("ray_cluster")


@pytest.fixture
def driver(dataset, tmp_path):
    with Driver(new_run(dataset, tmp_path / "run", budget=1)) as driver:
        wait_for(lambda: driver.lease.store_answers)
        yield driver


@pytest.fixture
def needs(tmp_path):
    return Needs(str(tmp_path / "run"), str(tmp_path / "run/data"), [])


@pytest.fixture
def reports(monkeypatch):
    """Each entry is a node, with what its check will say."""
    reports = {}
    alike = {"Alive": True, "Resources": {"CPU": 1}, "NodeManagerAddress": "127.0.0.1"}
    monkeypatch.setattr(ray, "nodes", lambda: [alike | {"NodeID": n, "NodeManagerHostname": n} for n in reports])
    monkeypatch.setattr(preflight, "inspect", lambda node, *_: ray.put(reports[node["NodeID"]]))
    return reports


def capacity_of(driver, needs):
    return Capacity(driver.run, driver.lease, driver.log, driver.progress, ToyTrainer(None), needs)


def decided(nodes):
    wait_for(lambda: nodes.look() or not nodes.undecided)
    return nodes.usable


@pytest.mark.parametrize(("fault", "problem"), [("exit", "Its check crashed"), ("hang", "Its check hung")])
def test_a_check_that_does_not_finish_is_no_pass(driver, needs, tmp_path, monkeypatch, fault, problem):
    monkeypatch.setattr(nodes_module, "_FIRST_PAUSE_SECONDS", 0.1)
    monkeypatch.setattr(nodes_module, "_CHECK_SECONDS", 2 if fault == "hang" else 100)
    with pytest.raises(AroError, match=problem):
        run_tuner(driver, ToyTrainer(tmp_path / "log", {"check": fault}), needs=needs)
    assert (driver.progress.checked, driver.run.started) == (False, {})


def test_the_node_whose_torch_differs_from_the_others_is_set_aside(driver, needs, reports):
    def join(**versions):
        reports.update({name: NodeReport(name, versions={"torch": each}) for name, each in versions.items()})
        return decided(nodes)

    nodes = Nodes(driver.lease, driver.log, ToyTrainer(None), needs)
    assert join(odd="2.13.0", a="2.12.0", b="2.12.0") == {"a", "b"}
    assert join(c="2.13.0", d="2.13.0", e="2.13.0", f="2.12.0") == {"a", "b", "f"}
    first = driver.log.lines[0][1]
    assert first.startswith("odd ")
    assert first.endswith("It has torch 2.13.0, and the other workers have 2.12.0.")


def test_a_node_is_not_blamed_while_the_store_is_down_for_the_driver_too(driver, needs, reports, monkeypatch):
    monkeypatch.setattr(nodes_module, "_FIRST_PAUSE_SECONDS", 0)
    nodes = Nodes(driver.lease, driver.log, ToyTrainer(None), needs)
    with monkeypatch.context() as outage:
        outage.setattr(type(driver.lease), "store_answers", False)
        reports["late"] = NodeReport("late", ["It cannot read the data."], may_pass=True)
        for _ in range(20):
            nodes.look()
    assert (nodes.undecided, nodes.aside) == ({"late"}, {})
    reports["late"] = NodeReport("late")
    assert (decided(nodes), driver.log.lines) == ({"late"}, [])


def test_each_type_of_gpu_is_measured_on_a_node_that_works(driver):
    types = {"a": "T4", "b": "T4", "c": "A100"}
    results = {"a": NodeFault("a", "no driver", False), "b": 2, "c": 6}
    usable = {node: {"CPU": 1, "GPU": 1, f"accelerator_type:{kind}": 1} for node, kind in types.items()}
    hosts = SimpleNamespace(trials_at_once=lambda assignment, most, nodes: ray.put(results.pop(min(nodes))))
    packings = GpuPackings(driver.run, driver.log, None, blame=lambda fault: usable.pop(fault.node))
    wait_for(lambda: not packings.measure(hosts, usable))
    assert (packings.fewest, results, list(usable)) == (2, {}, ["b", "c"])


def test_a_measurement_that_hangs_is_given_up(driver, monkeypatch):
    monkeypatch.setattr(gpu_packings, "_LONGEST_SECONDS", 0.2)
    ended, hang = [], ray.remote(lambda: time.sleep(3600))
    hosts = SimpleNamespace(trials_at_once=lambda *_: hang.remote(), end_measuring_host=lambda: ended.append(1))
    packings = GpuPackings(driver.run, driver.log, None, blame=None)
    wait_for(lambda: not packings.measure(hosts, {"a": {"CPU": 1, "GPU": 1}}))
    assert (packings.fewest, ended) == (1, [1])
    assert "It hung" in driver.log.lines[-1][1]


def test_a_node_that_met_a_fault_of_storage_is_checked_again(driver, needs, reports, monkeypatch):
    monkeypatch.setattr(nodes_module, "_STORAGE_PAUSE_SECONDS", 0.1)
    reports["a"], capacity = NodeReport("a"), capacity_of(driver, needs)
    assert decided(capacity.nodes) == {"a"}
    capacity.blame(NodeFault("a", "Quota exceeded.", of_storage=True))
    assert not capacity.nodes.usable
    wait_for(lambda: capacity.nodes.look() or capacity.nodes.usable, 20)


def test_a_search_on_cpus_stops_when_a_late_gpu_turns_out_unusable(driver, needs, reports, monkeypatch):
    reports["head"], capacity = NodeReport("head"), capacity_of(driver, needs)
    capacity.prepare(lambda: None)
    reports["gpu"] = NodeReport("gpu", ["The driver is too old."])
    plain = ray.nodes()
    late = plain[1] | {"Resources": {"CPU": 1, "GPU": 1}}
    monkeypatch.setattr(ray, "nodes", lambda: [plain[0], late])
    with pytest.raises(AroError, match="The driver is too old"):
        wait_for(lambda: capacity.update(1), 20)


def test_a_look_takes_time_in_proportion_to_the_nodes(driver, needs, reports):
    def seconds(count):
        reports.update({str(number): NodeReport(str(number)) for number in range(count)})
        assert len(decided(nodes)) == count
        return min(timeit.repeat(nodes.look, timer=time.thread_time, repeat=5, number=1))

    nodes = Nodes(driver.lease, driver.log, ToyTrainer(None), needs)
    few = seconds(100)
    assert seconds(1600) < 4 * 16 * few


@pytest.mark.parametrize("name", ["opencv-python", "opencv-python-headless"])
def test_any_build_of_opencv_on_a_node_meets_the_clients(name):
    assert preflight._installed(name).startswith(cv2.__version__)
