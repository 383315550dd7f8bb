"""Whether two probes gave the same training. This module does not import torch."""

import numpy as np

from aro_detector.training.self_check.messages import Figures

TOLERANCES = {
    "loss": 0.02,
    "gradient": 0.55,
    "gradient in layer": 0.9,
    "gains' and biases' gradient": 0.3,
    "gradient's size": 0.2,
    "update's size": 0.1,
    "update's direction": 0.3,
    "norm statistics": 0.03,
    "scores": 0.03,
    "boxes": 0.1,
}
"""Against fp32 on the CPU. A missing gradient is off by 1, and an unrelated one by 1.4."""
_EXACT_TOLERANCE = 1e-3


def differences(found: Figures, expected: Figures) -> dict[str, float]:
    """The distance between each pair of figures, as a share of the expected one's size."""
    return {
        name: float(np.linalg.norm(found[name] - right) / max(np.linalg.norm(right), 1e-30))
        if found[name].shape == right.shape
        else np.inf
        for name, right in expected.items()
    }


def disagreement(found: Figures, expected: Figures, exactly: bool) -> str | None:
    """The first figure that is off by more than rounding explains. `exactly` is for equal kernels."""
    for name, difference in differences(found, expected).items():
        if not np.isfinite(difference):
            return f"it gave no finite {name}"
        if difference > (_EXACT_TOLERANCE if exactly else TOLERANCES[name.rstrip(" 0123456789")]):
            return f"it got the {name} wrong by {difference:.1%}"
    return None
