import json
import math

import cv2
import numpy as np
import pytest

from aro_datasets import enhancement
from aro_datasets.images import decode
from aro_datasets.imaging import quality
from support import invoke, read_table, write_files


@pytest.fixture
def murky():
    return np.random.default_rng(0).integers([10, 60, 90], [70, 160, 200], (48, 64, 3)).astype(np.uint8)


def printed_gamma(level, mean):
    share = mean / 255 if mean / 255 <= 0.5 else 1 - mean / 255
    return 255 * (level / 255) ** (1 / (1 + (1 - 0.6 * share) * math.cos(math.pi * level / 255)))


def hsi(pixels):
    red, green, blue = pixels.reshape(-1, 3).T.astype(float)
    intensity = (red + green + blue) / 3
    hue = np.arctan2(math.sqrt(3) * (green - blue), 2 * red - green - blue)
    return hue, 1 - np.minimum.reduce([red, green, blue]) / np.maximum(intensity, 1e-9), intensity


def test_white_balance_follows_equation_1(murky):
    means = murky.mean((0, 1))
    np.testing.assert_allclose(enhancement.balance_white(murky), murky * means.sum() / (3 * means), atol=0.51)


@pytest.mark.parametrize("mean", [5, 25, 100, 127.5, 150, 240])
def test_gamma_has_the_shape_of_equations_2_to_5_wherever_they_rise_enough(mean):
    printed = np.array([printed_gamma(level, mean) for level in range(256)])
    np.testing.assert_allclose(enhancement.printed_gamma_curve(mean), printed)
    steep = np.diff(printed) > 0.5
    ratios = np.diff(enhancement.gamma_curve(mean))[steep] / np.diff(printed)[steep]
    assert steep.sum() > 60
    np.testing.assert_allclose(ratios, ratios[0])


def test_gamma_is_monotone_and_keeps_contrast_on_every_image():
    assert printed_gamma(128, 25) > printed_gamma(230, 25)
    for mean in range(256):
        curve = enhancement.gamma_curve(mean)
        assert (curve[0], curve[-1]) == pytest.approx((0, 255))
        assert np.diff(curve).min() > 0.25


def test_no_step_blows_up_the_noise_of_an_empty_channel(murky):
    murky[..., 0] %= 3
    for step in (enhancement.balance_white, enhancement.stretch_channels):
        assert step(murky)[..., 0].max() == 6


def test_red_is_stretched_upward_blue_downward_and_green_both_ways(murky):
    murky[..., 0] *= 2
    stretched = enhancement.stretch_channels(murky)
    assert (stretched.min((0, 1)).tolist(), stretched.max((0, 1)).tolist()) == ([20, 0, 0], [255, 255, 199])


def test_the_stretch_in_hsi_is_linear_and_keeps_the_hue(murky):
    murky = (murky * np.linspace(0.5, 1.25, 64)[:, None]).astype(np.uint8)  # Else the gain would hit its limit.
    stretched = enhancement.stretch_saturation_and_intensity(murky)
    plain = ((stretched.max(-1) < 255) & (stretched.min(-1) > 20) & (np.ptp(stretched, axis=-1) > 40)).flatten()
    (hue, *before), (new_hue, *after) = hsi(murky), hsi(stretched)
    assert plain.mean() > 0.3
    assert np.abs(np.sin((hue - new_hue) / 2))[plain].max() < 0.02
    for old, new, top in zip(before, after, (1, 255), strict=True):
        low, high = np.percentile(old, [0.2, 99.8])
        np.testing.assert_allclose((new / top)[plain], ((old - low) / (high - low))[plain], atol=0.025)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("colour", [(0, 0, 0), (255, 255, 255), (0, 90, 200), (128, 128, 128)])
@pytest.mark.parametrize("size", [1, 20])
def test_a_flat_image_stays_flat_and_has_finite_scores(colour, size):
    enhanced = enhancement.enhance(np.full((size, size, 3), colour, np.uint8))
    assert (enhanced == enhanced[0, 0]).all()
    assert np.isfinite([quality.uiqm(enhanced), quality.uciqe(enhanced)]).all()
    if len(set(colour)) == 1:
        assert enhanced[0, 0].tolist() == [pytest.approx(colour[0], abs=5)] * 3
        assert np.ptp(enhanced) == 0


def test_uiqm_equals_a_plain_calculation(murky):
    pixels = murky.astype(float)
    red, green, blue = pixels.reshape(-1, 3).T
    opponents = red - green, (red + green) / 2 - blue
    means = [np.mean(sorted(each)[307:-307]) for each in opponents]
    spread = sum(np.mean((each - mean) ** 2) for each, mean in zip(opponents, means, strict=True))
    uicm = -0.0268 * math.hypot(*means) + 0.1586 * math.sqrt(spread)
    padded = np.pad(pixels, [(1, 1), (1, 1), (0, 0)], "reflect")
    across, down = padded[:, 2:] - padded[:, :-2], padded[2:] - padded[:-2]
    edges = pixels * np.hypot(
        across[:-2] + 2 * across[1:-1] + across[2:], down[:, :-2] + 2 * down[:, 1:-1] + down[:, 2:]
    )
    uism = uiconm = 0
    for top in range(0, 48, 8):
        for left in range(0, 64, 8):
            block, edge = (each[top : top + 8, left : left + 8] for each in (pixels, edges))
            michelson = (block.max() - block.min()) / (block.max() + block.min())
            uiconm -= michelson * math.log(michelson) / 48
            for channel, luma in enumerate([0.299, 0.587, 0.114]):
                if low := edge[..., channel].min():
                    uism += luma * 2 / 48 * math.log(edge[..., channel].max() / low)
    assert quality.uiqm(murky) == pytest.approx(0.0282 * uicm + 0.2953 * uism + 3.5753 * uiconm, abs=1e-4)


def test_uciqe_of_red_beside_white():
    """sRGB red has L* 53.24 and C* 104.55."""
    image = np.array([[[255, 0, 0], [255, 255, 255]]] * 100, np.uint8)
    expected = 0.4680 * 1.0455 / 2 + 0.2745 * (1 - 0.5324) + 0.2576 * 1.0455 / math.hypot(1.0455, 0.5324) / 2
    assert quality.uciqe(image) == pytest.approx(expected, abs=1e-3)


def test_the_command_writes_images_a_sheet_and_scores(tmp_path, murky):
    files = {"dive/é.PNG": cv2.imencode(".png", murky[..., ::-1])[1].tobytes(), "b.jpg": (30, 20), "bad.jpg": "x"}
    source, out = write_files(tmp_path, files), tmp_path / "out"
    for _ in range(2):
        done = invoke("enhance", source, "--out", out, "--json")
        assert done.exit_code == 1
        assert "bad.jpg: not a readable image" in done.stderr
    np.testing.assert_array_equal(decode((out / "images/dive/é.PNG").read_bytes(), ""), enhancement.enhance(murky))
    assert decode((out / "sheet.jpg").read_bytes(), "").shape == (3 * 320, 2 * 320, 3)
    scores = read_table(out, "scores.parquet")
    assert [(row["image"], row["method"]) for row in scores[3:]] == [
        ("dive/é.PNG", method) for method in ("original", "clahe", "underwater")
    ]
    assert scores[3]["uiqm"] == quality.uiqm(murky)
    assert json.loads(done.stdout)["clahe"]["uciqe"] == pytest.approx(
        (scores[1]["uciqe"] + scores[4]["uciqe"]) / 2
    )
