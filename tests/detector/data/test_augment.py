from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch

from aro_datasets.dataset.decoded import DecodedSplit
from aro_datasets.dataset.shards import open_dataset
from aro_datasets.images import GREY
from aro_detector.data.augment import Augmenter, plan_epoch
from aro_detector.data.loading import ImageSource, Labels
from aro_detector.data.shapes import covering_size, usual_size
from aro_detector.device.lanes import Lane
from support import write_files

NAMES = "mosaic mosaic_off scale translate degrees shear fliplr flipud hue saturation brightness copy_paste"


def augment(split, seed=0, batch=8, progress=0.5, shape="square", **values):
    hyper = {name: torch.tensor(float(values.get(name, 0))) for name in NAMES.split()}
    images = ImageSource(split, torch.device("cpu"), True)
    augmenter = Augmenter(Labels.of(split), images, batch, shape)
    plan = augmenter.plan(np.random.default_rng(seed))
    next(augmenter.load_blocks(images, plan.blocks, Lane()))
    return augmenter(plan.rows[0], plan.pastes[0], plan.draws[0], hyper, torch.tensor(progress)), plan.blocks[0][
        plan.rows[0]
    ]


def split_of(root, images):
    files = {"data.yaml": "train: images\nval: images\nnames: [red, green, blue]"}
    for index, (pixels, rows) in enumerate(images):
        files[f"images/{index}.png"] = cv2.imencode(".png", pixels[..., ::-1])[1].tobytes()
        files[f"labels/{index}.txt"] = rows
    return DecodedSplit(open_dataset(write_files(root, files)), "train", 128)


def ellipses_in(folder, sizes):
    """Black images of three shapes, each with one ellipse that fills its box in the colour of its class."""
    images = []
    for label, (width, height) in enumerate(sizes):
        pixels = np.zeros((height, width, 3), np.uint8)
        cv2.ellipse(pixels, (60, 100), (40, 24), 0, 0, 360, (255 * np.eye(3)[label]).tolist(), -1)
        images.append((pixels, f"{label} {60.5 / width} {100.5 / height} {81 / width} {49 / height}"))
    return split_of(folder, images)


@pytest.fixture(scope="module")
def ellipses(tmp_path_factory):
    return ellipses_in(tmp_path_factory.mktemp("ellipses"), [(256, 192), (144, 256), (256, 256)])


@pytest.fixture(
    scope="module",
    params=[
        ("square", [(256, 192), (144, 256), (256, 256)], (128, 128)),
        ("rectangle", [(256, 192), (144, 256), (256, 144)], (96, 128)),
        ("rectangle", [(128, 256), (110, 256), (160, 256)], (128, 64)),
    ],
    ids=["square", "wide", "tall"],
)
def shaped(request, tmp_path_factory):
    """A split, a value of `shape`, and the samples' size."""
    shape, sizes, size = request.param
    return ellipses_in(tmp_path_factory.mktemp("shaped"), sizes), shape, size


@pytest.mark.parametrize(
    ("counts", "usual", "covering"),
    [
        ({(320, 180): 5}, (192, 320), (192, 320)),
        ({(320, 240): 7, (320, 180): 3}, (256, 320), (256, 320)),
        ({(320, 240): 3, (320, 180): 7}, (192, 320), (256, 320)),
        ({(240, 320): 7, (320, 240): 2, (320, 180): 1}, (320, 256), (320, 320)),
        ({(240, 320): 5, (320, 240): 5}, (320, 320), (320, 320)),
        ({(320, 9): 1}, (96, 320), (96, 320)),
    ],
)
def test_a_rectangle_holds_most_images_in_training_and_all_in_validation(counts, usual, covering):
    split = SimpleNamespace(shape=(10, 320, 320, 3), sizes=np.repeat(list(counts), list(counts.values()), 0))
    assert (usual_size(split, "rectangle"), covering_size(split, "rectangle")) == (usual, covering)
    assert usual_size(split, "square") == covering_size(split, "square") == (320, 320)


def test_windows_reach_both_ends_of_an_image_that_overflows_and_never_leave_it(tmp_path):
    wide, tall = np.zeros((64, 128, 3), np.uint8), np.full((128, 96, 3), 255, np.uint8)
    tall[..., 0] = np.arange(128)[:, None]
    split = split_of(tmp_path, [(each, "0 0.5 0.5 0.2 0.2") for each in (wide, wide, tall)])
    batch, picks = augment(split, batch=96, shape="rectangle")
    seen = batch.images[picks[:, 0] == 2][..., 64] * 255
    assert (seen[:, 1] > 254).all()
    tops = seen[:, 0, 0].round()
    assert (tops == 0).sum() > 3 < (tops == 64).sum()
    assert len(tops.unique()) > 8


def test_without_augmentation_the_image_is_only_centred(ellipses):
    batch, picks = augment(ellipses)
    index = picks[:, 0].tolist().index(0)
    expected = torch.full((128, 128, 3), float(GREY))
    expected[16:112] = torch.tensor(ellipses.mapped()[0, :96])
    torch.testing.assert_close(batch.images[index].permute(1, 2, 0) * 255, expected, atol=0.05, rtol=0)
    box = batch.boxes[:, batch.valid & (batch.image_index == index)]
    np.testing.assert_allclose(box.flatten(), [30.25, 66.25, 40.5, 24.5], atol=1e-3)


@pytest.mark.parametrize("seed", range(12))
def test_boxes_stay_on_their_objects(shaped, seed):
    split, shape, (tall, wide) = shaped
    values = {
        "mosaic": 0.7,
        "scale": 0.4,
        "translate": 0.2,
        "degrees": 60,
        "shear": 10,
        "fliplr": 0.5,
        "flipud": 0.5,
    }
    batch, _ = augment(split, seed, shape=shape, **values)
    assert batch.images.shape == (8, 3, tall, wide)
    centres, halves = batch.boxes[:2, batch.valid].T, batch.boxes[2:, batch.valid].T / 2
    assert ((centres - halves > -1e-3) & (centres + halves < torch.tensor([wide, tall]) + 1e-3)).all()
    checked = 0
    for index, image in enumerate(batch.images):
        for label in range(3):
            painted = (image[label] > 0.5).numpy().astype(np.uint8)
            boxes = batch.boxes.T[batch.valid & (batch.image_index == index) & (batch.labels == label)].numpy()
            for x, y, width, height, _ in cv2.connectedComponentsWithStats(painted)[2][1:]:
                if min(x, y) > 0 and x + width < wide and y + height < tall:
                    assert np.abs(boxes - [x + width / 2, y + height / 2, width, height]).max(1).min() < 2
                    checked += 1
            for x, y, width, height in boxes:
                clipped = min(x - width / 2, y - height / 2, wide - x - width / 2, tall - y - height / 2) < 0.01
                rows, columns = (
                    slice(int(at - size / 2), int(at + size / 2) + 1) for at, size in ((y, height), (x, width))
                )
                assert painted[rows, columns].any() if clipped else painted[int(y), int(x)]
    assert checked


def test_mosaic_stops_for_the_last_part_of_the_run(ellipses):
    def most_boxes(progress):
        batch, _ = augment(ellipses, batch=32, progress=progress, mosaic=1, mosaic_off=0.2)
        return batch.image_index[batch.valid].bincount().max()

    assert most_boxes(0.79) > 1
    assert most_boxes(0.81) == 1


def test_hue_turns_colours_and_leaves_grey_alone(ellipses):
    plain, turned = (augment(ellipses, hue=hue)[0].images for hue in (0, 0.3))
    grey = plain.std(1, keepdim=True).expand_as(plain) < 1e-6
    torch.testing.assert_close(turned[grey], plain[grey])
    assert (turned - plain).abs().max() > 0.5


@pytest.fixture(scope="module")
def specks(tmp_path_factory):
    """A small red ellipse, a large green square, and a background."""
    small, large, empty = np.zeros((3, 128, 128, 3), np.uint8)
    cv2.ellipse(small, (30, 90), (4, 3), 0, 0, 360, (255, 0, 0), -1)
    large[14:114, 14:114, 1] = 255
    rows = [f"0 {30.5 / 128} {90.5 / 128} {9 / 128} {7 / 128}", f"1 0.5 0.5 {100 / 128} {100 / 128}", ""]
    return split_of(tmp_path_factory.mktemp("specks"), zip([small, large, empty], rows, strict=True))


@pytest.mark.parametrize("seed", range(4))
def test_pasted_objects_are_labelled_where_they_land(specks, seed):
    values = {"mosaic": 0.3, "degrees": 60, "fliplr": 0.5}
    (plain, picks), (batch, _) = (augment(specks, seed, 32, copy_paste=each, **values) for each in (0, 1))
    pasted = batch.valid & ~plain.valid
    assert (batch.labels[pasted] == 0).all()
    assert set(picks[batch.image_index[pasted], 0]) == {0, 1, 2}
    assert (batch.boxes[2, pasted] < batch.boxes[3, pasted]).any()  # Some have turned upright.
    changed = (batch.images != plain.images).any(1)
    for index, (x, y, width, height) in zip(
        batch.image_index[pasted], batch.boxes.T[pasted].tolist(), strict=True
    ):
        around = index, slice(round(y - 8), round(y + 8)), slice(round(x - 8), round(x + 8))
        red = (batch.images[:, 0][around] > 0.5) & changed[around]
        left, top, across, down = cv2.boundingRect(red.byte().numpy())
        np.testing.assert_allclose(
            [left + across / 2, top + down / 2, across, down], [8, 8, width, height], atol=2.5
        )
        changed[around] = False
    assert not changed.any()


@pytest.mark.parametrize("size", [(64, 128), (128, 96)])
def test_pasted_objects_land_in_each_quarter_of_a_rectangle(tmp_path, size):
    pixels, (tall, wide) = np.zeros((*size, 3), np.uint8), size
    pixels[20:28, 30:38, 0] = 255
    split = split_of(tmp_path, [(pixels, f"0 {34 / wide} {24 / tall} {8 / wide} {8 / tall}")])
    plain, batch = (augment(split, batch=16, shape="rectangle", copy_paste=each)[0] for each in (0, 1))
    pasted = batch.valid & ~plain.valid
    x, y = batch.boxes[:2, pasted].long()
    assert (batch.images[batch.image_index[pasted], 0, y, x] > 0.9).all()
    assert set((2 * x // wide + 2 * (2 * y // tall)).tolist()) == {0, 1, 2, 3}


def test_pasting_hides_no_small_object_and_ends_with_the_mosaic(tmp_path, specks):
    rows = "".join(f"0 {(x + 0.5) / 32} {(y + 0.5) / 32} 0.03 0.03\n" for x in range(32) for y in range(32))
    crowded = split_of(tmp_path, [(np.zeros((128, 128, 3), np.uint8), rows)])
    assert augment(crowded, batch=16, copy_paste=1)[0].valid[-64:].sum() < 8
    late = augment(specks, batch=16, copy_paste=1, progress=0.9, mosaic_off=0.2)[0]
    assert not late.valid[-64:].any()


def test_a_crowded_image_keeps_every_box(tmp_path):
    rows = "".join(f"0 {(x + 0.5) / 40} {(y + 0.5) / 25} 0.02 0.03\n" for x in range(40) for y in range(25))
    split = split_of(tmp_path, [(np.zeros((128, 128, 3), np.uint8), rows)])
    assert augment(split, batch=4)[0].valid.sum() == 4000


@pytest.mark.parametrize(("count", "batch", "block"), [(21, 8, 24), (21, 8, 16), (301, 12, 120), (9, 8, 16)])
def test_each_tile_shows_every_image_and_none_twice_in_a_step(count, batch, block):
    """The room for a step's boxes rests on the latter."""
    small = SimpleNamespace(draw=lambda rng, block: block)
    for seed in range(20):
        plan = plan_epoch(np.random.default_rng(seed), count, batch, block, small)
        picks = np.stack([plan.blocks[step * batch // block][rows] for step, rows in enumerate(plan.rows.numpy())])
        for tile in np.moveaxis(picks, -1, 0):
            assert set(tile.flat) == set(range(count))
            assert all(len(set(step)) == batch for step in tile)
