"""The model that a run hands back, and its settings."""

from aro_cluster.results.conclusion import conclusion_of
from aro_cluster.results.export import export
from aro_cluster.run.checkpoints import BEST_WEIGHTS, has_weights, weights_key
from aro_cluster.run.replay import Run

BEST_SETTINGS = "best.yaml"


def copy_best(run: Run, copied: int | None) -> int | None:
    """Copies the recommended training's weights to the top of a staged run, with their settings beside them.

    Takes and returns the trial whose weights are known to be there.
    """
    with run.lock:
        trial = conclusion_of(run).exported_trial if run.staged else None
        settings = "" if trial is None else export(run).text
    if trial is None or not has_weights(run.store, trial):
        return copied
    if trial != copied and not run.store.holds(BEST_WEIGHTS, weights := run.store.read(weights_key(trial))):
        run.store.write(BEST_WEIGHTS, weights)
    run.store.write(BEST_SETTINGS, settings.encode())
    return trial
