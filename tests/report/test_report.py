"""The page, as headless Chromium shows it."""

import shutil
import sys
from pathlib import Path

import msgspec
import numpy as np
import pytest
from playwright.sync_api import sync_playwright

from aro_cluster.driver.coordinator import trial_seed
from aro_cluster.driver.driver import Driver
from aro_cluster.report import charts, facts
from aro_cluster.report.scale import Scale
from aro_cluster.results.conclusion import conclusion_of
from aro_datasets.dataset.shards import open_dataset
from support import TWO_AXES, ToyTrainer, invoke, new_run, play

MARKUP = '<img src=x onerror="document.title=1"> 魚 $_{'
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


def page_of(browser, location, file):
    assert invoke("report", location, "-o", file).exit_code == 0
    page, seen = browser.new_page(offline=True), []
    page.on("request", lambda request: seen.append(request.url))
    for event in ("pageerror", "console"):
        page.on(event, lambda error: seen.append(str(error)))
    page.goto(file.as_uri())
    assert [each for each in seen if not each.startswith("data:")] == [file.as_uri()]
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    return page


@pytest.fixture(scope="module")
def finished(scenes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    shutil.copytree(scenes, folder / "data")
    (folder / "data/data.yaml").write_text(f"names: ['{MARKUP}', b, c]")
    run = new_run(open_dataset(str(folder / "data")), folder / "<b>run", budget=30, epochs=10, space=TWO_AXES)
    return play(run, ToyTrainer(folder / "log", {trial_seed(0, 3): "raise"}, noise=0.01))


def test_the_page_opens_with_the_answer_and_shows_names_as_text(browser, finished, tmp_path):
    page, conclusion = page_of(browser, finished.store.location, tmp_path / "page.html"), conclusion_of(finished)
    assert page.inner_text("h1") == "The tuned settings beat the defaults"
    assert f"{conclusion.gain.low:+.4f} to {conclusion.gain.high:+.4f}" in page.inner_text(".figures")
    assert "mosaic 0.3 →" in page.inner_text("#changes")
    assert f"aro export '{finished.store.location}' -o best.yaml\naro train --hyp best.yaml" in page.inner_text(
        "pre"
    )
    assert page.locator("img").count() == 5
    name, defaults, winner, *_ = page.locator("#classes tr").nth(1).locator("td").all_inner_texts()
    assert name == MARKUP
    expected = [conclusion.gain.defaults_fitness / 0.55 / 2, conclusion.gain.fitness / 0.55 / 2]
    assert [float(defaults), float(winner)] == pytest.approx(expected, abs=1e-3)
    assert "Trial 3 failed: KeyError: 'no such layer'" in page.inner_text("#problems")


def test_the_table_sorts_both_ways_with_empty_cells_last(browser, finished, tmp_path):
    page = page_of(browser, finished.store.location, tmp_path / "page.html")
    scores = sorted(float(f"{trial.fitness:.4g}") for trial in finished.complete)
    for expected in (scores[::-1], scores):
        page.click("#trials >> text=fitness")
        cells = page.locator("#trials td:nth-child(3)").all_inner_texts()
        assert list(map(float, cells[: len(scores)])) == expected
        assert len(cells) == len(finished.ended) > len(scores)


def test_the_hyperparameter_that_decides_the_score_matters_most(finished):
    assert facts.importance(finished)["mosaic"] > 0.9


@pytest.mark.parametrize(("budget", "slope"), [(12, 1), (50, 0)])
def test_few_trials_or_pure_noise_show_no_importances(dataset, tmp_path, budget, slope):
    run = new_run(dataset, tmp_path / "run", budget=budget, space=TWO_AXES)
    assert not facts.importance(play(run, ToyTrainer(tmp_path / "log", noise=0.01, slope=slope)))


class Scored(ToyTrainer):
    """`score` gives the fitness from the assignment and the toy's own score."""

    def start(self, assignment, checkpoint):
        training = super().start(assignment, checkpoint)
        score, epochs = self.score(assignment, training.score), training.epochs
        training.epochs = lambda: ({"fitness": score * (training.epoch / training.length)} for _ in epochs())
        return training


def scored(dataset, folder, score):
    trainer = Scored(folder / "log", noise=0.01)
    trainer.score = score
    return play(new_run(dataset, folder / "run", budget=20, space=TWO_AXES), trainer)


def test_when_the_defaults_win_the_figures_and_the_curve_are_the_mean_of_their_runs(browser, dataset, tmp_path):
    def score(assignment, own):
        return 0.9 if assignment.trial == 0 else own if assignment.values["mosaic"] == 0.3 else own / 10

    run = scored(dataset, tmp_path, score)
    own = [trial for trial in run.ended.values() if run.values(trial.trial) == run.defaults]
    usual = np.mean([trial.fitness for trial in own])
    page = page_of(browser, run.store.location, tmp_path / "page.html")
    assert page.inner_text("h1") == "Use the defaults"
    assert page.locator(".figures b").all_inner_texts()[0] == f"{usual:.4f}"
    assert not any(word in page.inner_text(".figures") for word in ("Gain", "against"))
    lines = charts._curves(run, conclusion_of(run), Scale(run)).axes[0].lines
    (curve,) = (line.get_ydata() for line in lines if line.get_label() == "Recommended")
    assert curve == pytest.approx([usual / 3, 2 * usual / 3, usual])


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(("huge", "below"), [(-1e30, 0.2), (-sys.float_info.max, 0.5), (1e308, 0.2)])
def test_huge_scores_leave_the_page_readable(browser, dataset, tmp_path, huge, below):
    run = scored(dataset, tmp_path, lambda each, own: huge if each.values["mosaic"] < below else own)
    assert huge in [trial.fitness for trial in run.complete]
    page = page_of(browser, run.store.location, tmp_path / "page.html")
    assert page.inner_text("h1") == "The tuned settings beat the defaults"
    assert len(page.inner_text("#summary")) < 400
    assert np.ptp(charts._curves(run, conclusion_of(run), Scale(run)).axes[0].get_ylim()) < 3


def test_leaks_are_shown_as_text_above_the_figures(browser, dataset, tmp_path):
    run = new_run(dataset, tmp_path / "run")
    manifest = run.shards.manifest
    manifest = msgspec.structs.replace(manifest, summary=msgspec.structs.replace(manifest.summary, leaks=[MARKUP]))
    play(run, ToyTrainer(tmp_path / "log"), 6, shards=msgspec.structs.replace(run.shards, manifest=manifest))
    page = page_of(browser, run.store.location, tmp_path / "page.html")
    assert page.locator(".leak:has(+ .figures)").all_inner_texts() == [MARKUP]


@pytest.mark.parametrize(("events", "heading"), [(1, "No trial has completed"), (6, "unconfirmed")])
def test_a_running_search_has_a_page(browser, dataset, tmp_path, events, heading):
    run = play(new_run(dataset, tmp_path / "run"), ToyTrainer(tmp_path / "log"), events)
    with Driver(run):
        page = page_of(browser, tmp_path / "run", tmp_path / "page.html")
    assert heading in page.inner_text("h1")
    assert "running" in page.inner_text("p")


@pytest.mark.parametrize("version", ["v1", "v2", "v3"])
def test_older_runs_have_a_page(browser, tmp_path, version):
    assert (
        page_of(browser, Path(__file__).parents[1] / f"fixtures/{version}/run", tmp_path / "page.html")
        .locator("img")
        .count()
    )
