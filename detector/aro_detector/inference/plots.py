"""An evaluation's curves and confusion matrix, as images."""

import io
import warnings

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from aro_detector.inference.evaluation import Evaluation
from aro_detector.scoring.metrics import CONFIDENCES

_MOST_IN_A_LEGEND = 20
_MOST_LABELLED_CELLS = 30
_LONGEST_NAME = 30


def evaluation_plots(evaluation: Evaluation) -> dict[str, bytes]:
    """Draw the curves and the confusion matrix, as PNG files by name."""
    # Class names are text, not formulas, and may be in a script that the font lacks.
    with matplotlib.rc_context({"text.parse_math": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        return {
            "pr_curve.png": _png(_curves(evaluation, "precision_by_recall", "Recall", "Precision")),
            "f1_curve.png": _png(_curves(evaluation, "f1_by_confidence", "Confidence", "F1")),
            "confusion.png": _png(_confusion(evaluation)),
        }


def _curves(evaluation: Evaluation, field: str, across: str, up: str) -> Figure:
    figure = Figure((8, 5), layout="constrained")
    axes = figure.add_subplot(xlabel=across, ylabel=up, xlim=(0, 1), ylim=(0, 1.01), title=f"{up} at IoU 0.5")
    axes.set_prop_cycle(
        color=matplotlib.colormaps["tab10"](range(10)).tolist() * 2, linestyle=["-"] * 10 + ["--"] * 10
    )
    values = np.array([getattr(each.curves, field) for each in evaluation.classes])
    lines = [
        *axes.plot(CONFIDENCES, values.T, linewidth=1),
        *axes.plot(CONFIDENCES, values.mean(0), "k-", linewidth=3),
    ]
    names = [*(each.name[:_LONGEST_NAME] for each in evaluation.classes), "all classes"]
    shown = slice(None if len(values) <= _MOST_IN_A_LEGEND else -1, None)
    figure.legend(lines[shown], names[shown], loc="outside right upper", frameon=False)
    return figure


def _confusion(evaluation: Evaluation) -> Figure:
    names, counts = evaluation.confusion["classes"], np.array(evaluation.confusion["counts"])
    side = min(4 + 0.35 * len(names), 16)
    figure = Figure((side + 1, side), layout="constrained")
    title = f"At confidence {evaluation.confidence:.2f} and IoU 0.5"
    axes = figure.add_subplot(xlabel="Predicted", ylabel="True", title=title)
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    figure.colorbar(axes.imshow(shares, cmap="Blues", vmin=0, vmax=1), label="Share of the row", shrink=0.7)
    if len(names) <= _MOST_LABELLED_CELLS:
        labels = [name[:_LONGEST_NAME] for name in names]
        axes.set_xticks(range(len(names)), labels, rotation=45, ha="right")
        axes.set_yticks(range(len(names)), labels)
        for row, column in np.argwhere(counts).tolist():
            colour = "white" if shares[row, column] > 0.5 else "black"
            axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=colour)
    return figure


def _png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=120)
    return buffer.getvalue()
