"""A parameter with a `when` is searched only in the trials that meet it."""

import numpy as np
import pytest
import yaml

from aro_cluster.driver.earlier import earlier_settings
from aro_cluster.run.replay import Run
from aro_cluster.search.space import Space
from aro_cluster.trainers.built_in import detector_space
from aro_cluster.trainers.kinds import trainer_kind
from aro_cluster.trainers.space import read_space, written_entry
from aro_cluster.trainers.specs import load_spec
from aro_datasets.errors import AroError
from aro_detector.families.hyperparameter import Hyperparameter
from support import ToyTrainer, invoke, new_run, play

CHAIN = yaml.safe_load("""
dampening: {low: 0.0, high: 1.0, default: 0.0, when: {nesterov: false, depth: [2, 3]}}
nesterov: {choices: [false, true], when: {optimizer: sgd}}
optimizer: {choices: [adam, sgd]}
depth: {low: 1, high: 4}
rate: {low: 0.1, high: 0.2, default: 0.5, when: {optimizer: [sgd]}}
""")
DECLARED = {
    "optimizer": Hyperparameter("optimizer", "adam", "", choices=("adam", "sgd")),
    "momentum": Hyperparameter("momentum", 0.9, ""),
    "lr": Hyperparameter("lr", 0.5, ""),
}


def test_inactive_parameters_take_their_defaults_and_the_model_does_not_see_them():
    parameters, defaults = read_space(CHAIN)
    space, rng = Space(parameters), np.random.default_rng(0)
    assert (list(defaults), defaults["rate"]) == (list(CHAIN), 0.5)
    for position in rng.random((200, len(space))):
        values = space.decode(position)
        sgd = values["optimizer"] == "sgd"
        active = [sgd and not values["nesterov"] and values["depth"] in (2, 3), sgd, True, True, sgd]
        assert [space.is_active(name, values) for name in CHAIN] == active
        assert all(values[name] == defaults[name] for name, on in zip(CHAIN, active, strict=True) if not on)
        other = np.where(active, position, rng.random(len(space)))
        assert space.decode(other) == values
        encoded = list(space.encode_known(values).values())
        assert np.ptp(space.features(np.array([position, other, encoded])), axis=0).max() < 1e-9


@pytest.mark.parametrize("optimizers", [["adam", "sgd"], ["sgd", "adam"]])
def test_a_space_is_written_as_it_is_read(optimizers):
    parameters, defaults = read_space(CHAIN | {"optimizer": {"choices": optimizers}})
    assert defaults["rate"] == (0.2 if optimizers[0] == "sgd" else 0.5)
    written = yaml.safe_dump(
        {each.name: written_entry(each, defaults[each.name]) for each in parameters}, sort_keys=False
    )
    assert read_space(yaml.safe_load(written)) == (parameters, defaults)


def test_a_condition_on_a_fixed_value_is_decided_at_once():
    parameters, defaults = read_space(CHAIN | {"optimizer": "adam"})
    assert ([each.name for each in parameters], defaults["rate"]) == (["depth"], 0.5)
    parameters, defaults = read_space(CHAIN | {"optimizer": "sgd"})
    assert ([each.name for each in parameters if each.when], defaults["rate"]) == (["dampening"], 0.2)


def test_an_entry_for_another_model_is_as_if_it_were_not_written():
    written = {
        "lr": {"low": 0.1, "high": 0.2, "when": {"model": ["a", "b"]}},
        "depth": {"choices": [1, 2], "when": {"model": "b"}},
        "momentum": {"high": 0.5, "when": {"depth": 2}},
    }
    assert read_space(written, DECLARED, {"model": "c"}) == read_space({}, DECLARED)
    assert read_space(written, DECLARED, {"model": "a"}) == read_space({"lr": {"low": 0.1, "high": 0.2}}, DECLARED)
    with pytest.raises(AroError, match="Unknown hyperparameter 'depth'"):
        read_space(written, DECLARED, {"model": "b"})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("momentum: {when: {optimiser: sgd}}", "Did you mean 'optimizer'"),
        ("momentum: {when: {optimizer: sdg}}", "momentum: in `when`.*Did you mean 'sgd'"),
        ("momentum: {when: {lr: 0.5}}", "lr, which is a range"),
        (
            "momentum: {when: {lr: 0.5}}\nlr: {choices: [0.1, 0.2]}",
            r"to be 0.5, but the search tries \[0.1, 0.2\]",
        ),
        ("momentum: {when: {momentum: 0.5}}", "circle: momentum needs momentum"),
        ("lr: {when: {optimizer: sgd}}\noptimizer: {when: {lr: 0.5}}", "circle"),
        ("momentum: {when: sgd}", "must hold names and values"),
        ("momentum: {when: {optimizer: []}}", "one or more values"),
        ("momentum: {when: {lr: {low: 0.1}}}", "one or more values"),
    ],
)
def test_mistakes_are_named(text, message):
    with pytest.raises(AroError, match=message):
        read_space(yaml.safe_load(text), DECLARED)


@pytest.mark.parametrize("value", [5, 2.5, "deep"])
def test_a_whole_number_that_is_never_tried_is_refused(value):
    with pytest.raises(AroError, match="whole numbers from 1 to 4"):
        read_space(CHAIN | {"nesterov": {"choices": [False, True], "when": {"depth": value}}})


@pytest.mark.parametrize("trainer", ["aro", "ultralytics", "module:train"])
def test_every_trainer_reads_conditions(tmp_path, trainer):
    space = "optimizer: {choices: [adamw, sgd]}, momentum: {low: 0.7, high: 0.8, when: {optimizer: sgd}}"
    (tmp_path / "spec.yaml").write_text(f"space: {{{space}}}")
    spec = load_spec(tmp_path / "spec.yaml", {"trainer": trainer})
    parameters, defaults = trainer_kind(spec).space(spec, None)
    assert not Space(parameters).is_active("momentum", defaults)
    assert defaults["momentum"] == (0.75 if ":" in trainer else 0.9)


def test_a_conditional_run_is_replayed_reported_and_taken_over(dataset, tmp_path):
    space = {"optimizer": ["adamw", "sgd"], "momentum": {"low": 0.7, "high": 0.8, "when": {"optimizer": "sgd"}}}
    run = play(new_run(dataset, tmp_path / "run", budget=12, space=space), ToyTrainer(tmp_path / "log"))
    assert Run.open(run.store.location).search.space.parameters == run.search.space.parameters
    assert [invoke(command, tmp_path / "run").exit_code for command in ("export", "report")] == [0, 0]
    spec = load_spec(None, {"from": run.store.location, "space": space})
    tried = [*map(run.values, run.started), *earlier_settings(spec, *detector_space(spec))]
    assert {(each["optimizer"], each["momentum"] <= 0.8) for each in tried} == {("adamw", False), ("sgd", True)}
