"""Generated underwater-like scenes in the YOLO layout, for the demo and for tests."""

from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from aro_datasets.storage.store import FolderStore
from aro_datasets.text import to_yaml

Outline = NDArray[np.float64]


def _fish() -> Outline:
    angles = np.linspace(-2.7, 2.7, 24)
    return np.vstack(
        [np.column_stack([0.75 * np.cos(angles) + 0.25, 0.45 * np.sin(angles)]), [[-1, 0.45], [-1, -0.45]]]
    )


def _jellyfish() -> Outline:
    angles = np.linspace(np.pi, 2 * np.pi, 14)
    tentacles = np.column_stack([np.linspace(0.7, -0.7, 9), np.resize([0.0, 1.0], 9)])
    return np.vstack([0.8 * np.column_stack([np.cos(angles), np.sin(angles)]), tentacles])


def _starfish() -> Outline:
    angles = np.arange(10) * np.pi / 5
    return np.column_stack([np.cos(angles), np.sin(angles)]) * np.resize([1.0, 0.42], 10)[:, None]


_ANIMALS: dict[str, tuple[Callable[[], Outline], tuple[int, int, int]]] = {
    "fish": (_fish, (70, 190, 235)),  # Blue, green, red.
    "jellyfish": (_jellyfish, (235, 190, 225)),
    "starfish": (_starfish, (70, 80, 220)),
}


def generate(folder: Path, train: int, val: int, size: int = 160, seed: int = 0) -> None:
    """Writes a YOLO dataset with so many training and validation images, each `size` pixels wide."""
    store = FolderStore(folder)
    rng = np.random.default_rng(seed)
    for split, count in (("train", train), ("val", val)):
        for index in range(count):
            pixels, rows = _scene(rng, size, size * 3 // 4)
            store.write(f"{split}/images/{index:04d}.jpg", cv2.imencode(".jpg", pixels)[1].tobytes())
            store.write(f"{split}/labels/{index:04d}.txt", "".join(rows).encode())
    store.write(
        "data.yaml", to_yaml({"train": "train/images", "val": "val/images", "names": list(_ANIMALS)}).encode()
    )


def _scene(rng: Generator, width: int, height: int) -> tuple[NDArray[np.uint8], list[str]]:
    light = np.linspace(1.0, rng.uniform(0.3, 0.7), height)[:, None, None]
    murk = cv2.resize(rng.normal(0, 14, (5, 6, 3)), (width, height), interpolation=cv2.INTER_CUBIC)
    water = light * rng.uniform((110, 90, 10), (190, 160, 50)) + murk
    scene = water.clip(0, 255).astype(np.uint8)
    rows = []
    placed: list[tuple[Outline, float]] = []
    for _ in range(rng.integers(2, 7)):
        label = int(rng.integers(len(_ANIMALS)))
        shape, colour = list(_ANIMALS.values())[label]
        radius = rng.uniform(0.07, 0.17) * width
        centre = rng.uniform(1.1 * radius, np.array([width, height]) - 1.1 * radius)
        if any(np.linalg.norm(centre - other) < 0.8 * (radius + reach) for other, reach in placed):
            continue
        placed.append((centre, radius))
        tilt = rng.uniform(-0.5, 0.5)
        turn = np.array([[np.cos(tilt), np.sin(tilt)], [-np.sin(tilt), np.cos(tilt)]])
        outline = (shape() * (int(rng.choice([-1, 1])), 1) @ turn * radius + centre).round().astype(np.int32)
        cv2.fillPoly(scene, [outline], (colour + rng.normal(0, 20, 3)).tolist(), cv2.LINE_AA)
        low, high = outline.min(0) / (width, height), (outline.max(0) + 1) / (width, height)
        rows.append(
            " ".join([str(label), *(f"{value:.5f}" for value in (*(low + high) / 2, *(high - low)))]) + "\n"
        )
    haze = rng.uniform(0.1, 0.5)
    hazy = (1 - haze) * scene + haze * water + rng.normal(0, 4, water.shape)
    return hazy.clip(0, 255).astype(np.uint8), rows
